// How often the verdict was the class that a person gave.

import { el, meter, table } from "../dom.js";

export function agreementTable(heading, rows, name) {
  if (!rows.length) return el("p.muted", {}, "No case has both a verdict and a label yet.");
  const share = ({ agreed, cases }) => el("span.share", {}, meter(agreed / cases), `${Math.round((100 * agreed) / cases)}%`);
  return table(
    [heading, "Cases", "Blind", "Agreement"],
    rows.map((row) => [name(row), row.cases.toLocaleString(), row.blind.toLocaleString(), share(row)]),
  );
}
