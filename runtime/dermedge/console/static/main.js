// Shows the view that the address names. The address holds at most a case's number, since browsers keep a history.

import { ApiError } from "./api.js";
import { clearToast, toast } from "./dialogs.js";
import { el, empty, fill } from "./dom.js";
import { events, follow, refresh, state } from "./state.js";
import caseView from "./views/case.js";
import cases from "./views/cases.js";
import device from "./views/device.js";
import examine from "./views/examine.js";
import label from "./views/label.js";
import proposals from "./views/proposals.js";
import studies from "./views/studies.js";
import { sentence } from "./words.js";

// Each is given a signal that ends it, and resolves to its content.
const VIEWS = { examine, label, cases, case: caseView, proposals, studies, device };
const main = document.querySelector("main");
let shown;

async function show() {
  shown?.abort();
  const { signal } = (shown = new AbortController());
  const [asked, argument] = location.hash.slice(1).split("/");
  const name = Object.hasOwn(VIEWS, asked) ? asked : "examine";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${name === "case" ? "cases" : name}` ? "page" : null;
  }
  document.querySelector("dialog")?.close(); // it may show a case that is gone
  main.inert = true;
  const content = await VIEWS[name](signal, argument).catch((error) => empty("Nothing to show", sentence(error.message)));
  if (signal.aborted) return;
  document.title = `${sentence(name)} · dermedge`;
  main.inert = false;
  main.className = name;
  fill(main, el("h1.unseen", {}, sentence(name)), content);
  main.scrollTop = 0;
  main.focus();
  refresh().catch(() => {}); // `follow` reports a daemon that is away
}

function showStatus() {
  const { proposals, problems, study } = state.status;
  for (const [id, number] of [["#proposal-count", proposals], ["#problem-count", problems.length]]) {
    Object.assign(document.querySelector(id), { hidden: !number, textContent: number });
  }
  const modes = Object.keys(study).filter((mode) => study[mode]);
  document.querySelector("#modes").textContent = sentence(modes.join(", "));
}

/** A key presses the button that names it. Space is a key like any other, so a pedal never hits the focused button. */
function pressKey(event) {
  const typing = event.target.matches("input:not([type=checkbox]), textarea, select");
  if (typing || event.ctrlKey || event.metaKey || event.altKey || main.inert || document.querySelector("dialog")) return;
  const key = event.key === " " ? "Space" : event.key.toUpperCase();
  const target = document.querySelector(`[aria-keyshortcuts~="${CSS.escape(key)}"]`);
  if (!target) return;
  event.preventDefault();
  if (!event.repeat) target.click();
}

addEventListener("unhandledrejection", (event) => {
  if (event.reason instanceof ApiError) toast(sentence(event.reason.message), { error: true });
  if (event.reason instanceof ApiError || event.reason.name === "AbortError") event.preventDefault();
});
events.addEventListener("status", showStatus);
events.addEventListener(
  "examination",
  () => {
    addEventListener("keydown", pressKey);
    addEventListener("hashchange", (event) => {
      if (!event.oldURL.includes("#case/")) clearToast();
      show();
    });
    events.addEventListener("erasure", show);
    show();
  },
  { once: true },
);
follow();
