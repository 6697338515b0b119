// One case: its pictures, and beside them its verdict, its label and the cases like it.

import { get } from "../api.js";
import { ask } from "../dialogs.js";
import { el, fill } from "../dom.js";
import { fullName } from "../words.js";
import { labels } from "./labels.js";
import { thumbnail } from "./tile.js";
import { verdict } from "./verdict.js";

function figure(src, caption, alt) {
  const onclick = () => ask(`${caption}: ${alt.toLowerCase()}`, () => el("img.large", { src, alt }), "Close");
  const onerror = () => node.remove(); // not every model has heat maps
  const node = el("button.figure", { type: "button", onclick }, el("img", { src, alt, onerror }), el("span", {}, caption));
  return node;
}

export class Panel {
  pictures = el("div.pictures");
  element = el("section.panel", { "aria-label": "Verdict and label" });
  #verdict = el("div.verdict", { "aria-live": "polite" });
  #labels = el("div.labels");
  #similar = el("div.similar");
  #changed;
  shown = null;

  /** `changed` is given the case whenever its label is changed here. */
  constructor(changed) {
    this.#changed = changed;
    this.element.append(this.#verdict, this.#labels, this.#similar);
  }

  clear(message) {
    this.shown = null;
    fill(this.#verdict, message);
    for (const part of [this.pictures, this.#labels, this.#similar]) fill(part);
  }

  show(found) {
    const before = this.shown;
    this.shown = found;
    const differs = (...keys) => keys.some((key) => before?.[key] !== found[key]);
    if (differs("number", "label", "basis", "provisional", "hidden")) fill(this.#labels, labels(found, this.#changed));
    if (differs("number", "hidden")) {
      fill(this.#verdict, verdict(found));
      fill(this.#similar);
      // The verdict is painted first.
      fill(this.pictures);
      requestAnimationFrame(() => setTimeout(() => this.shown?.number === found.number && this.#illustrate(this.shown)));
    }
  }

  async #illustrate({ number, hidden, verdict }) {
    fill(
      this.pictures,
      figure(`/v1/cases/${number}/picture`, `Case ${number}`, "The captured image"),
      verdict.label && figure(`/v1/cases/${number}/heat-map`, "Heat map", "What counted most is outlined"),
    );
    const similar = hidden ? [] : await get(`cases/${number}/similar`);
    if (this.shown?.number !== number || !similar.length) return;
    const link = (like) => el("a", { href: `#case/${like.number}`, title: fullName(like.label) }, thumbnail(like.number), el("small", {}, fullName(like.label)));
    fill(this.#similar, el("h2", {}, "Similar confirmed cases"), el("div", {}, similar.map(link)));
  }
}
