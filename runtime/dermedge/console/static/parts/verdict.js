// What the model said of a case.

import { el, meter } from "../dom.js";
import { chance, fullName, reason, sentence } from "../words.js";

const LEADING = 3;

export function verdict({ verdict: { status, label, probabilities, refer, caution } }) {
  if (status !== "ok") {
    const [what, advice] = reason(status);
    const title = status === "hidden" ? what : `No answer: ${what.toLowerCase()}`;
    return el(status === "hidden" ? "div.banner" : "div.banner.declined", {}, el("strong", {}, title), el("span", {}, advice));
  }
  // With majority voting, the label need not be the most probable class.
  const ranked = Object.entries(probabilities).sort(([a, p], [b, q]) => (b === label) - (a === label) || q - p);
  const row = ([name, share]) => el("li", {}, el("span", {}, fullName(name)), meter(share), el("span", {}, chance(share)));
  return [
    refer
      ? el("div.banner.refer", {}, el("strong", {}, "⚑ Refer"), el("span", {}, "Flagged for a specialist."))
      : el("div.banner", {}, el("strong", {}, "Not flagged"), el("span", {}, "This does not rule out cancer.")),
    el("ol.leading", {}, ranked.slice(0, LEADING).map(row)),
    caution && el("small.caution", {}, `${sentence(caution)}.`),
  ];
}
