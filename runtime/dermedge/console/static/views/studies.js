// The study's modes, who labels, agreement, and cases in and out.

import { call, get, request } from "../api.js";
import { report, toast } from "../dialogs.js";
import { button, card, el, facts, field, filePicker, fill, input } from "../dom.js";
import { agreementTable } from "../parts/agreement.js";
import { state } from "../state.js";
import { BASES, count, release } from "../words.js";

export default async function studies(signal) {
  const [byBasis, byRelease] = [el("div"), el("div")];
  const { blind, frozen } = state.status.study;
  const labeller = input({ value: state.examination.labeller, placeholder: "nobody named" });

  async function onsubmit(event) {
    event.preventDefault();
    await call("PUT", "labeller", { body: { labeller: labeller.value } });
    toast("Saved.");
  }

  async function showAgreement() {
    const { releases, bases } = await get("agreement", {}, signal);
    fill(byBasis, agreementTable("Basis", bases, (row) => BASES[row.basis] ?? "Not recorded"));
    fill(byRelease, agreementTable("Verdict by", releases.slice(-12).reverse(), (row) => release(row.release)));
  }

  await showAgreement();
  return el(
    "div.cards",
    {},
    card(
      "Protocol",
      facts([
        ["Blind", blind ? "On: the label comes before the verdict" : "Off: the verdict is shown at once"],
        ["Frozen", frozen ? "On: the model stays as it is" : "Off: the model keeps learning"],
      ]),
      el("p.muted", {}, "Whoever runs the study sets these in the device's configuration."),
    ),
    card(
      "Who is labelling",
      el("form.bar", { onsubmit }, field("Labeller", labeller), el("button", {}, "Save")),
      el("p.muted", {}, "Recorded with each label from now on. It is never sent to the fleet."),
    ),
    card(
      "Pathology results",
      el("p.muted", {}, "A CSV with a label column, and either case, or patient and lesion. Results outrank opinions."),
      el("div.bar", {}, filePicker("Import a CSV", { accept: ".csv,.tsv,.txt" }, (files) => importResults(files).then(showAgreement))),
    ),
    card(
      "Export",
      el("p.muted", {}, "References become pseudonyms. Times, labellers and notes are left out."),
      el("div.bar", {}, button("Images and CSV", () => download(false)), button("DICOM", () => download(true))),
    ),
    card("Agreement by basis", byBasis),
    card("Agreement by release", byRelease),
  );
}

async function importResults([file]) {
  try {
    const { labelled } = await call("POST", "pathology", { body: file });
    toast(`Labelled ${count(labelled.length, "case")} by histopathology.`);
  } catch (error) {
    report("Nothing was imported", [error.message]);
  }
}

/** Asked for twice: the browser saves a long download without holding it in memory, but would hide a refusal. */
async function download(dicom) {
  await (await request("GET", "export", { query: { dicom } })).body.cancel();
  el("a", { href: `/v1/export?dicom=${dicom}`, download: true }).click();
}
