// Giving a label. No button is pressed until a person presses it.

import { call } from "../api.js";
import { ask } from "../dialogs.js";
import { button, el, field, input } from "../dom.js";
import { refresh, state } from "../state.js";
import { BASES, fullName } from "../words.js";

export function classButtons(choose, { label = null, guess = null, keys = false } = {}) {
  return state.classes.map(({ name, full_name }, at) => {
    const key = keys && at < 9 && String(at + 1);
    return el(
      "button",
      {
        type: "button",
        name: `class ${name}`,
        class: name === guess && "guess",
        title: full_name,
        "aria-pressed": String(name === label),
        "aria-keyshortcuts": key,
        onclick: (event) => event.detail < 2 && choose({ label: name }), // a double tap must not label the next case
      },
      key && el("kbd", { "aria-hidden": "true" }, key),
      el("span", {}, full_name),
    );
  });
}

export function newClassForm(choose) {
  const name = input({ required: true, autofocus: true, pattern: ".*\\S.*" });
  const onsubmit = (event) => {
    event.preventDefault();
    choose({ label: name.value, new_class: true });
  };
  return [
    el("form.bar", { onsubmit }, field("New class", name), el("button.primary", {}, "Add and label")),
    el("p.muted", {}, "Class names may go to the fleet. Keep patients' details out of them."),
  ];
}

export async function undo(number) {
  const found = await call("POST", `cases/${number}/undo`);
  await refresh(); // a class may have gone with its only label
  return found;
}

/** `changed` is given the case after each change. */
export function labels(found, changed) {
  const histopathology = el("input", { type: "checkbox", name: "basis", "aria-keyshortcuts": "H" });
  const label = found.provisional ? null : found.label;

  async function give(choice) {
    if (!choice) return;
    const body = { ...choice, basis: histopathology.checked ? "histopathology" : "opinion" };
    const labelled = await call("PUT", `cases/${found.number}/label`, { body });
    if (choice.new_class) await refresh();
    changed(labelled);
  }

  const source = [BASES[found.basis], found.labeller].filter(Boolean).join(", ");
  return [
    el(
      "div.bar",
      {},
      el("p.grow.given", { role: "status" }, el("strong", {}, label ? `✓ ${fullName(label)}` : "Your label"), el("small", {}, source)),
      el("label.check", {}, histopathology, BASES.histopathology),
      label && button("Undo", async () => changed(await undo(found.number)), { "aria-keyshortcuts": "U" }),
    ),
    el(
      "div.classes",
      { role: "group", "aria-label": "Label" },
      classButtons(give, { label, guess: found.verdict.label, keys: true }),
      button("New class…", async () => give(await ask("Add a class", newClassForm))),
    ),
  ];
}
