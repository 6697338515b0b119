// Building the page. Text only ever enters it as text nodes.

/** `tag` may carry classes, as in "p.muted". Attributes and children that are null or false are left out. */
export function el(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (value != null && value !== false) node.setAttribute(key, value === true ? "" : value);
  }
  node.append(...present(children));
  return node;
}

/** Replaces the children, and keeps the keyboard on the control with the same `name`. */
export function fill(parent, ...children) {
  const focused = parent.contains(document.activeElement) && document.activeElement.getAttribute("name");
  parent.replaceChildren(...present(children));
  if (focused) parent.querySelector(`[name="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false);
}

export function button(text, onclick, attributes = {}) {
  return el("button", { type: "button", name: text, onclick, ...attributes }, text);
}

/** The browser is told to remember nothing of what is typed. */
export function input(attributes) {
  return el("input", { autocomplete: "off", spellcheck: "false", maxlength: 100, ...attributes });
}

export function field(name, control) {
  return el("label.field", {}, el("span", {}, name), control);
}

export function filePicker(text, attributes, take) {
  const picker = el("input", { type: "file", hidden: true, ...attributes });
  picker.addEventListener("change", () => {
    const files = [...picker.files];
    picker.value = "";
    if (files.length) take(files);
  });
  return [button(text, () => picker.click()), picker];
}

export function meter(share) {
  const bar = el("i");
  bar.style.width = `${100 * share}%`;
  return el("span.meter", { "aria-hidden": "true" }, bar);
}

export function card(title, ...children) {
  return el("section.card", {}, el("h2", {}, title), children);
}

export function facts(rows) {
  const given = rows.filter(([, value]) => value != null && value !== false);
  return el("dl", {}, given.map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));
}

export function table(head, rows) {
  const line = (tag) => (cells) => el("tr", {}, cells.map((cell) => el(tag, {}, cell)));
  return el("table", {}, el("thead", {}, line("th")(head)), el("tbody", {}, rows.map(line("td"))));
}

export function empty(title, text) {
  return el("div.empty", {}, el("h2", {}, title), el("p", {}, text));
}
