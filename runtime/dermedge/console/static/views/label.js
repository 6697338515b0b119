// The queue of cases that are most worth labelling, one at a time.

import { get } from "../api.js";
import { button, el, empty, fill } from "../dom.js";
import { undo } from "../parts/labels.js";
import { Panel } from "../parts/panel.js";
import { state } from "../state.js";
import { fullName, moment } from "../words.js";

const BATCH = 50;

export default async function label(signal) {
  const header = el("header.bar");
  const skipped = new Set();
  let queue = [];
  let last = null; // the case that was labelled before this one

  const panel = new Panel((found) => {
    if (found.number !== panel.shown?.number) return; // a second tap on a case that has gone by
    if (panel.shown.hidden || !found.label) return show(found); // a blind label is answered by the verdict
    last = found;
    return next();
  });

  async function next() {
    if (!queue.length) {
      const ranked = await get("cases", { only: "worth-labelling", limit: BATCH + skipped.size }, signal);
      queue = ranked.filter((own) => !skipped.has(own.number));
    }
    show(queue.shift());
  }

  async function takeBack() {
    const found = await undo(last.number);
    if (panel.shown) queue.unshift(panel.shown);
    last = null;
    show(found);
  }

  function show(found) {
    if (found) panel.show(found);
    else panel.clear(empty("Nothing left to label", skipped.size ? "Skipped cases return when you come back." : "New captures will queue up here."));
    const labelled = found?.label && !found.provisional;
    const pass = () => {
      skipped.add(found.number);
      return next();
    };
    const order = state.status.study.blind ? "Newest first" : "Most instructive first";
    const about = found && [found.patient, found.lesion, moment(found.captured_at)].filter(Boolean).join(" · ");
    fill(
      header,
      el("p.grow.given", {}, el("strong", {}, order), el("small", {}, about)),
      last && !labelled && button(`Undo #${last.number}: ${fullName(last.label)}`, takeBack, { class: "clipped", "aria-keyshortcuts": "U" }),
      found && button(labelled ? "Next" : "Skip", pass, { name: "pass", class: labelled && "primary", "aria-keyshortcuts": "N" }),
    );
  }

  await next();
  return [header, el("div.stage", {}, panel.pictures), panel.element];
}
