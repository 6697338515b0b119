// One case in full, with the other images of its lesion.

import { call, get } from "../api.js";
import { confirm, toast } from "../dialogs.js";
import { button, card, el, facts, field, fill, input } from "../dom.js";
import { Panel } from "../parts/panel.js";
import { summary } from "../parts/tile.js";
import { BASES, fullName, moment, release } from "../words.js";

const AROUND = 12; // images of the lesion, before and after this one

export default async function caseView(signal, argument) {
  const path = `cases/${Number(argument) || 0}`;
  const [record, timeline] = [el("div"), el("div.timeline")];
  const panel = new Panel(load);

  async function load() {
    const [found, history, lesion] = await Promise.all(["", "/history", "/lesion"].map((part) => get(path + part, {}, signal)));
    const at = lesion.findIndex((own) => own.number === found.number);
    const alone = el("p.muted", {}, "Images with the same patient and lesion reference appear here side by side.");
    panel.show(found);
    fill(record, describe(found, history));
    fill(timeline, lesion.length > 1 ? lesion.slice(Math.max(0, at - AROUND), at + AROUND).map((own) => visit(own, found)) : alone);
    return found;
  }

  async function erase() {
    const effect = "Its image and all that this device learned from it go at once, and leave the fleet's model with the next update. This cannot be undone.";
    if (!(await confirm(`Erase case ${found.number}?`, effect, "Erase for good"))) return;
    await call("DELETE", path);
    location.replace("#cases");
    toast(`Case ${found.number} is erased.`);
  }

  async function onsubmit(event) {
    event.preventDefault();
    await call("PATCH", path, { body: Object.fromEntries(new FormData(event.target)) });
    await load();
    toast("Saved.");
  }

  const found = await load();
  return [
    el(
      "header.bar",
      {},
      el("a.button", { href: "#cases" }, "‹ Cases"),
      el("p.grow.given", {}, el("strong", {}, `Case ${found.number}`), el("small", {}, moment(found.captured_at))),
      button("Erase…", erase, { class: "danger" }),
    ),
    el("div.stage", {}, panel.pictures),
    panel.element,
    el(
      "div.cards",
      {},
      el("div.wide", {}, card("This lesion over time", timeline)),
      card(
        "References and note",
        el(
          "form.stack",
          { onsubmit, autocomplete: "off" },
          field("Patient", input({ name: "patient", value: found.patient })),
          field("Lesion", input({ name: "lesion", value: found.lesion })),
          field("Note", el("textarea", { name: "note", rows: 3, maxlength: 2000, spellcheck: "false" }, found.note)),
          el("button", {}, "Save"),
        ),
      ),
      card("Record", record),
    ),
  ];
}

function visit(own, current) {
  return el(
    "a.tile",
    { href: `#case/${own.number}`, "aria-current": own.number === current.number && "true" },
    el("img", { src: `/v1/cases/${own.number}/picture`, alt: `Case ${own.number}`, loading: "lazy" }),
    el("strong", {}, moment(own.captured_at)),
    el("small", {}, summary(own)),
  );
}

function describe(found, history) {
  const given = (own) => [fullName(own.label), BASES[own.basis], own.labeller, moment(own.labelled_at)].filter(Boolean).join(" · ");
  const use = found.sealed_group ? `In sealed group ${found.sealed_group}` : found.held_back ? "Held back, to check learning" : "On this device only";
  return facts([
    ["Verdict by", release(found.release) + (found.head ? `, head ${found.head}` : "")],
    ["Examination", found.examination],
    ["File", found.file],
    [found.provisional ? "Provisional" : "Label", found.label && given(found)],
    ["Blind label", found.blind_label && fullName(found.blind_label)],
    ...history.filter((own) => own.label).reverse().map((own) => ["Before", given(own)]),
    ["Use", use],
  ]);
}
