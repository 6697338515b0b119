// The console's wording. None of it says that a lesion is harmless: the model misses some cancers.

import { state } from "./state.js";

/** For each status but "ok": what happened, and what to do. */
const REASONS = {
  dark: ["Too dark", "Turn the light on and rest the dermoscope on the skin."],
  overexposed: ["Too bright", "Lower the light, or tilt away from the glare."],
  empty: ["Nothing in view", "Put the lesion in the middle of the picture."],
  blurred: ["Out of focus", "Focus, and hold still."],
  "wrong modality": ["Not a kind of image that the model knows", "Take it with the dermoscope."],
  unfamiliar: ["Unlike what the model has learned", "Check the picture. If it is good, judge the lesion yourself."],
  hidden: ["Blind study", "Give your label first. The verdict follows."],
};
const DAY = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export const BASES = { opinion: "Opinion", histopathology: "Histopathology" };

export function reason(status) {
  return REASONS[status] ?? ["The model failed", `Try again, and tell whoever runs the device (${status}).`];
}

export function fullName(name) {
  return state.classes.find((known) => known.name === name)?.full_name ?? name;
}

/** Never 0% or 100%, which would claim certainty. */
export function chance(share) {
  return share < 0.01 ? "<1%" : share > 0.99 ? ">99%" : `${Math.round(100 * share)}%`;
}

export function count(number, noun) {
  return `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;
}

export function sentence(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

export function day(time) {
  return DAY.format(new Date(time));
}

export function moment(time) {
  return MOMENT.format(new Date(time));
}

export function release(number) {
  return number ? `Release ${number}` : "Configured bundle";
}
