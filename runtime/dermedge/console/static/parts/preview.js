// The live picture. It asks for one frame at a time, and for none while it is out of sight.

import { pause, request } from "../api.js";
import { el, fill } from "../dom.js";
import { reason, sentence } from "../words.js";

export function preview(signal) {
  const canvas = el("canvas", { role: "img", "aria-label": "Live picture" });
  const hint = el("p.hint", { role: "status" });
  const element = el("div.live", {}, canvas, hint);

  function say(kind, title, advice) {
    if (element.dataset.state === kind && hint.textContent === title + advice) return;
    element.dataset.state = kind;
    fill(hint, el("strong", {}, title), el("span", {}, advice));
  }

  async function draw(response) {
    const bitmap = await createImageBitmap(await response.blob());
    if (canvas.width !== bitmap.width || canvas.height !== bitmap.height) {
      Object.assign(canvas, { width: bitmap.width, height: bitmap.height });
    }
    canvas.getContext("2d").drawImage(bitmap, 0, 0);
    bitmap.close();
    const status = response.headers.get("X-Hint");
    if (status === "ok") say("good", "✓ Focus and light", "");
    else say("flawed", `⚠ ${reason(status)[0]}`, reason(status)[1]);
  }

  async function run() {
    let drawing;
    while (!signal.aborted) {
      try {
        if (document.hidden) await pause(300);
        else {
          const [response] = await Promise.all([request("GET", "preview", { signal }), drawing]);
          drawing = draw(response);
        }
      } catch (error) {
        drawing = null;
        say("lost", "No picture", sentence(error.message));
        await pause(500);
      }
    }
  }

  run();
  return element;
}
