// What every view needs to know of the device. `events` tells of "examination", "erasure" and "status".

import { get, pause } from "./api.js";

export const state = { status: null, classes: [], examination: null };
export const events = new EventTarget();

export async function refresh() {
  const status = await get("status");
  state.classes = status.ready ? await get("classes") : [];
  state.status = status;
  events.dispatchEvent(new Event("status"));
}

export function takeExamination(examination) {
  const before = state.examination;
  if (before && examination.revision < before.revision) return; // overtaken on the way
  state.examination = examination;
  if (before && before.erasures !== examination.erasures) events.dispatchEvent(new Event("erasure"));
  events.dispatchEvent(new Event("examination"));
}

/** Follows the open examination for as long as the page lives, and so sees what pedals and other pages do. */
export async function follow() {
  const offline = document.querySelector("#offline");
  for (;;) {
    try {
      const after = offline.hidden && state.examination?.revision;
      const examination = await get("examination", { after });
      if (!offline.hidden || !state.status?.ready) await refresh();
      if (!after && state.examination) state.examination.revision = 0; // the daemon's clock may have stepped back
      offline.hidden = true;
      takeExamination(examination);
      if (examination.revision === after) await pause(300); // a busy daemon answers at once
    } catch {
      offline.hidden = false;
      await pause(1000);
    }
  }
}
