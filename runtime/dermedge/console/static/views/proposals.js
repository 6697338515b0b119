// Groups of doubtful cases, to name, merge or dismiss.

import { call, get } from "../api.js";
import { ask, confirm, toast } from "../dialogs.js";
import { button, el, empty, fill } from "../dom.js";
import { classButtons, newClassForm } from "../parts/labels.js";
import { thumbnail } from "../parts/tile.js";
import { refresh } from "../state.js";
import { count, fullName, sentence } from "../words.js";

const FIRST = 23;

export default async function proposals(signal) {
  const list = el("div.stack");
  const [chosen, leftOut] = [new Set(), new Set()];
  const merge = button("Merge and name…", () => name([...chosen]));
  const regroup = button("Group now", async () => {
    regroup.disabled = true;
    await call("POST", "proposals").finally(() => (regroup.disabled = false));
    await reload();
  });

  function show(open) {
    chosen.clear();
    merge.disabled = true;
    fill(list, open.length ? open.map(proposal) : empty("No proposals", "When doubtful or corrected cases look alike, they are offered here as a group."));
  }

  async function reload() {
    await refresh();
    show(await get("proposals", {}, signal));
  }

  async function name(group) {
    const cases = group.flatMap((own) => own.cases.filter((number) => !own.labelled.includes(number)));
    const left_out = cases.filter((number) => leftOut.has(number));
    const content = (answer) => [el("div.classes", {}, classButtons(answer)), newClassForm(answer)];
    const choice = await ask(`Label ${count(cases.length - left_out.length, "case")} as`, content);
    if (!choice) return;
    const body = { ...choice, proposals: group.map((own) => own.number), left_out };
    const { labelled } = await call("POST", "proposals/name", { body });
    await reload();
    toast(`Labelled ${count(labelled.length, "case")}.`);
  }

  async function dismiss({ number }) {
    if (!(await confirm(`Dismiss proposal ${number}?`, "Its cases stay, and are not proposed again.", "Dismiss it"))) return;
    await call("DELETE", `proposals/${number}`);
    await reload();
  }

  function member(number, { labelled }) {
    if (labelled.includes(number)) return el("a", { href: `#case/${number}` }, thumbnail(number), el("b", {}, "✓ Labelled"));
    const onclick = () => {
      leftOut.delete(number) || leftOut.add(number);
      node.ariaPressed = leftOut.has(number);
    };
    const attributes = { type: "button", "aria-label": `Leave out case ${number}`, "aria-pressed": String(leftOut.has(number)), onclick };
    const node = el("button", attributes, thumbnail(number));
    return node;
  }

  function proposal(own) {
    const onchange = (event) => {
      event.target.checked ? chosen.add(own) : chosen.delete(own);
      merge.disabled = chosen.size < 2;
    };
    const members = (...range) => own.cases.slice(...range).map((number) => member(number, own));
    const more = button(`+${own.cases.length - FIRST}`, () => more.replaceWith(...members(FIRST)), { title: "Show the rest" });
    const about = [`Proposal ${own.number}`, count(own.cases.length, "case"), own.known_as && fullName(own.known_as), own.provisional_label && `for now “${own.provisional_label}”`];
    return el(
      "section.card",
      { "aria-label": `Proposal ${own.number}` },
      el(
        "div.bar",
        {},
        el("p.grow.given", {}, el("strong", {}, sentence(own.kind)), el("small", {}, about.filter(Boolean).join(" · "))),
        el("label.check", {}, el("input", { type: "checkbox", onchange }), "Merge"),
        button("Dismiss", () => dismiss(own)),
        button("Name…", () => name([own]), { class: "primary" }),
      ),
      el("div.members", {}, members(0, FIRST), own.cases.length > FIRST && more),
    );
  }

  show(await get("proposals", {}, signal));
  return [el("header.bar", {}, el("p.grow.muted", {}, "Tap an image to leave it out. Labelled cases keep their labels."), merge, regroup), list];
}
