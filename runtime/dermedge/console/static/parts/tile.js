// A case as a thumbnail.

import { el } from "../dom.js";
import { day, fullName, reason } from "../words.js";

export function thumbnail(number) {
  return el("img", { src: `/v1/cases/${number}/thumbnail`, alt: `Case ${number}`, loading: "lazy" });
}

export function summary({ label, provisional, verdict }) {
  if (label) return provisional ? `${label} (provisional)` : `✓ ${fullName(label)}`;
  return verdict.label ? `Model: ${fullName(verdict.label)}` : reason(verdict.status)[0];
}

export function tile(found) {
  return el(
    "a.tile",
    { href: `#case/${found.number}` },
    thumbnail(found.number),
    found.verdict.refer && el("span.flag", {}, "⚑ Refer"),
    el(found.label ? "strong" : "span", {}, summary(found)),
    el("small", {}, `#${found.number} · ${day(found.captured_at)}`),
    el("small", {}, [found.patient, found.lesion].filter(Boolean).join(" · ")),
  );
}
