// The live picture, captures, and the verdict on the latest case of the open examination.

import { call } from "../api.js";
import { clearToast, report, toast } from "../dialogs.js";
import { button, el, empty, field, filePicker, fill, input } from "../dom.js";
import { Panel } from "../parts/panel.js";
import { preview } from "../parts/preview.js";
import { summary, thumbnail } from "../parts/tile.js";
import { events, state, takeExamination } from "../state.js";
import { count, sentence } from "../words.js";

export default async function examine(signal) {
  const panel = new Panel((found) => panel.shown?.number === found.number && panel.show(found));
  const strip = el("div.strip", { role: "group", "aria-label": "This examination" });
  // With each letter, since a pedal may capture before the field is left.
  const oninput = () => name({ patient: patient.value, lesion: lesion.value });
  const onkeydown = (event) => event.key === "Enter" && event.target.blur();
  const lesion = input({ placeholder: "optional", oninput, onkeydown });
  let named = false; // whether the patient's field had a reference that no key has changed yet
  const patient = input({
    placeholder: "optional",
    onkeydown,
    onfocus: () => (named = Boolean(patient.value)),
    oninput: () => {
      if (named || state.examination.cases.some((own) => own.patient)) lesion.value = ""; // it was the other patient's
      named = false;
      return oninput();
    },
  });
  let naming = Promise.resolve();
  let unanswered = 0; // namings
  let busy = false;
  let newest = 0; // a case that is newer takes over the panel

  function name(body) {
    const send = () => call("PUT", "examination", { body }).finally(() => unanswered--);
    unanswered++;
    naming = naming.catch(() => {}).then(send).then(takeExamination);
    return naming;
  }

  async function nextLesion() {
    await naming.catch(() => {});
    if (!state.examination.number) await name({});
    // Unique on this device, since lesions of patients without a reference are told apart by this alone.
    const { number, cases, ...now } = state.examination;
    const used = [now, ...cases].map((own) => Number(own.lesion?.match(`^E${number}-(\\d+)$`)?.[1] ?? 0));
    await name({ patient: now.patient, lesion: `E${number}-${Math.max(...used) + 1}` });
  }

  function update() {
    const { examination } = state;
    for (const [control, value] of [[patient, examination.patient], [lesion, examination.lesion]]) {
      const typing = unanswered || control.value.normalize("NFKC").trim().replace(/\s+/g, " ") === (value ?? "");
      if (!typing) control.value = value ?? "";
    }
    const [latest] = examination.cases;
    const current = examination.cases.find((own) => own.number === panel.shown?.number);
    if (latest?.number > newest) {
      if (newest) document.dispatchEvent(new Event("activity"));
      take(latest);
    } else if (current) panel.show(current);
    else if (!latest && !busy && panel.shown?.examination !== examination.number) invite();
    showStrip();
  }

  function take(found) {
    newest = found.number;
    panel.show(found);
  }

  function invite() {
    const how = state.status.camera ? "Press Capture, the space bar or the pedal." : "Upload a photo.";
    panel.clear(state.status.ready ? empty("Ready", how) : empty("No model yet", "The device waits for its first release."));
  }

  function showStrip() {
    const key = (own) => `${own.number} ${Boolean(own.label)} ${own.number === panel.shown?.number}`;
    const keys = state.examination.cases.map(key).join();
    if (keys === strip.dataset.keys) return;
    strip.dataset.keys = keys;
    const choice = (own) => {
      const onclick = () => {
        panel.show(state.examination.cases.find(({ number }) => number === own.number));
        showStrip();
      };
      const pressed = String(own.number === panel.shown?.number);
      const attributes = { type: "button", name: `case ${own.number}`, title: summary(own), "aria-pressed": pressed, onclick };
      return el("button", attributes, thumbnail(own.number), own.label && el("b", {}, "✓"));
    };
    fill(strip, state.examination.cases.map(choice));
  }

  /** The verdict before is taken off the screen at once, so that it cannot pass for that of a capture that fails. */
  async function add(options) {
    busy = true;
    clearToast();
    panel.clear(empty("Working…", ""));
    try {
      await naming; // a reference that was refused must not leave the capture with the wrong patient
      const found = await call("POST", "cases", options);
      if (found.number > newest) take(found);
    } catch (error) {
      naming = Promise.resolve();
      panel.clear(el("div.banner.declined", {}, el("strong", {}, "Nothing was captured"), el("span", {}, sentence(error.message))));
      return error.message;
    } finally {
      busy = false;
      showStrip();
    }
  }

  async function upload(files) {
    const failures = [];
    for (const file of files) {
      const failure = await add({ body: file, query: { file: file.name } });
      if (failure) failures.push(`${file.name}: ${failure}`);
    }
    const added = `Added ${count(files.length - failures.length, "photo")}`;
    if (files.length > 1) failures.length ? report(`${added} of ${files.length}`, failures) : toast(added);
  }

  events.addEventListener("examination", update, { signal });
  invite();
  update();
  const { camera } = state.status;
  return [
    el(
      "header.bar",
      {},
      field("Patient", patient),
      field("Lesion", lesion),
      button("Next lesion", nextLesion, { "aria-keyshortcuts": "L" }),
      button("Next patient", () => name({ next_patient: true }), { "aria-keyshortcuts": "N" }),
    ),
    el(
      "div.stage",
      {},
      camera ? preview(signal) : el("div.live", {}, empty("No camera", "Images come from uploads or a watched folder.")),
      panel.pictures,
      strip,
      el(
        "div.bar",
        {},
        camera && button("Capture", () => busy || add(), { class: "primary grow", "aria-keyshortcuts": "Space C" }),
        filePicker("Upload", { multiple: true, accept: "image/*,.heic,.dcm" }, upload),
      ),
    ),
    panel.element,
  ];
}
