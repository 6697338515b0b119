// What the device serves, learns and sends.

import { get } from "../api.js";
import { card, el, facts, fill, table } from "../dom.js";
import { agreementTable } from "../parts/agreement.js";
import { count, day, fullName, release, sentence } from "../words.js";

const REFRESH_MILLISECONDS = 5000;
const WEEKS = 12;
const DRIFTS = { inputs: "Recent images differ from earlier ones.", errors: "More verdicts are being corrected." };

export default async function device(signal) {
  const cards = el("div.cards");
  let shown;

  async function load() {
    const answers = await Promise.all(["status", "outbox", "agreement"].map((path) => get(path, {}, signal)));
    if (shown === (shown = JSON.stringify(answers))) return;
    const [status, outbox, { weeks }] = answers;
    const warnings = [...status.problems.map(sentence), ...status.drift.map((kind) => DRIFTS[kind])];
    fill(
      cards,
      warnings.length > 0 && el("div.wide.stack", {}, warnings.map((text) => el("p.banner.declined", {}, `⚠ ${text}`))),
      card("Model", model(status)),
      card("Agreement with the clinician", agreementTable("Week of", weeks.slice(-WEEKS).reverse(), (row) => day(`${row.week}T12:00`))),
      card("Fleet", status.fleet ? fleet(status.fleet) : el("p.muted", {}, "This device is in no fleet, and connects to nothing.")),
      card("Waiting to be sent", outbox.length ? outbox.map(update) : el("p.muted", {}, "Nothing.")),
    );
  }

  const timer = setInterval(() => document.hidden || load().catch(() => {}), REFRESH_MILLISECONDS);
  signal.addEventListener("abort", () => clearInterval(timer));
  await load();
  return cards;
}

function model({ ready, head, latency_ms, learning, labels, ...status }) {
  const labelled = Object.values(labels).reduce((sum, number) => sum + number, 0);
  return facts([
    ["Serving", ready ? release(status.release) : "Nothing: waiting for a release"],
    ["Head", head && head + (learning.tuned ? ", tuned here" : "")],
    ["Back end", status.back_end],
    ["Latency", latency_ms ? `${Math.round(latency_ms.median)} ms; 95% within ${Math.round(latency_ms.p95)} ms` : "No capture since the start"],
    ["Source", status.source],
    ["Cases", `${status.cases.toLocaleString()}, of which ${labelled.toLocaleString()} labelled`],
    ["Learning", sentence(learning.busy ? "due" : (learning.outcome ?? "no labels to learn from"))],
  ]);
}

function fleet(own) {
  const needed = Object.entries(own.patients_needed).filter(([, number]) => number);
  const about = facts([
    ["Device", own.device],
    ["Link", sentence(own.link)],
    ["Groups", `${own.sealed_groups} sealed`],
    ["Private updates", own.private_updates_left != null && `${own.private_updates_left} left`],
    ["New engine", own.engine_change && `${count(own.engine_change.cases_left, "case")} left to prepare`],
    ["Also sent", "Its release and health; when it tries a release, counts over groups of held-back patients"],
    ["Verdicts", own.publishes_verdicts ? "Published to the broker" : "Stay on the device"],
    ["Refused", own.refusal],
  ]);
  const rows = own.private_updates_left == null ? needed.map(([name, number]) => [fullName(name), number]) : [];
  return [about, rows.length > 0 && table(["Next group of", "Patients needed"], rows)];
}

function update({ sequence, bytes, store, withdrawals, started_from, trunks, sums, weights }) {
  const numbers = weights.reduce((sum, row) => sum + row.numbers, 0);
  return [
    el("p", {}, `Update ${sequence}, of ${count(bytes, "byte")}. It holds this and nothing else:`),
    table(["Class", "Patients", "Their mean"], sums.map((own) => [own.label, own.patients, count(own.numbers, "number")])),
    facts([
      ["Weights", weights.length ? `${count(numbers, "number")}, tuned from release ${started_from}` : "None"],
      ["Withdrawn", count(withdrawals, "group")],
      ["Store", store],
      ["Engine", `${trunks.slice(0, 12)}…`],
    ]),
    el("a.button", { href: `/v1/outbox/${sequence}`, download: `update-${sequence}.msgpack`, name: "payload" }, "Save the exact bytes"),
  ];
}
