// Messages and questions.

import { button, el, fill } from "./dom.js";

let timer;

export function toast(text, { action, error = false } = {}) {
  const box = document.querySelector("#toast");
  box.className = error ? "error" : "";
  fill(box, el("span", {}, error && "⚠ ", text), action, button("✕", clearToast, { "aria-label": "Close the message" }));
  clearTimeout(timer);
  timer = setTimeout(clearToast, error ? 20000 : 6000);
}

export function clearToast() {
  fill(document.querySelector("#toast"));
}

/** Resolves to what `content` passes to its argument, or to undefined if the dialog is cancelled. */
export function ask(title, content, cancel = "Cancel") {
  return new Promise((resolve) => {
    const answer = (value) => {
      resolve(value);
      dialog.close();
      dialog.remove();
    };
    const dialog = el(
      "dialog",
      { "aria-label": title, onclose: () => answer() },
      el("header.bar", {}, el("h2.grow", {}, title), button(cancel, () => answer())),
      content(answer),
    );
    document.body.append(dialog);
    dialog.showModal();
  });
}

export function confirm(title, text, verb) {
  return ask(title, (answer) => [el("p", {}, text), button(verb, () => answer(true), { class: "danger" })]);
}

export function report(title, lines) {
  return ask(title, () => lines.map((line) => el("p.lines", {}, line)), "Close");
}
