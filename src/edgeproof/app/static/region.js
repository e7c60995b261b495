// The preview, and the region that is dragged on it, in percent.

import { announce } from "./choices.js";
import { ask, byId } from "./dom.js";

const SMALLEST = 2;
export let region = null;
let sample = null;

function draw() {
  byId("region").hidden = byId("whole").hidden = !region;
  const hint = "Drag on the image to choose a region.";
  byId("region-text").textContent = region ? `Region ${region.join(", ")} %, widened to fit the model.` : hint;
  const [left, top, width, height] = (region ?? []).map((share) => `${share}%`);
  Object.assign(byId("region").style, { left, top, width, height });
}

export function setRegion(chosen) {
  region = chosen;
  draw();
}

export function preview(chosen = sample) {
  sample = chosen;
  byId("preview").hidden = !sample;
  byId("video").hidden = sample?.kind !== "video";
  const source = sample && `previews/${sample.id}/${sample.kind === "video" ? byId("position").value : 0}`;
  if (source && byId("picture").getAttribute("src") !== source) byId("picture").src = source;
}

export function watchRegion() {
  const stage = byId("stage");
  const place = (event) => {
    const box = byId("picture").getBoundingClientRect();
    const shares = [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height];
    return shares.map((share) => Math.round(100 * Math.min(Math.max(share, 0), 1)));
  };
  stage.onpointerdown = (down) => {
    const [x0, y0] = place(down);
    stage.setPointerCapture(down.pointerId);
    stage.onpointermove = (move) => {
      const [x, y] = place(move), sizes = [Math.abs(x - x0), Math.abs(y - y0)];
      region = Math.min(...sizes) >= SMALLEST ? [Math.min(x, x0), Math.min(y, y0), ...sizes] : null;
      draw();
    };
  };
  stage.onlostpointercapture = () => ((stage.onpointermove = null), announce());
  byId("whole").onclick = () => (setRegion(null), announce());
  byId("position").onchange = () => preview();
  byId("picture").onload = () => (byId("preview-problem").textContent = "");
  byId("picture").onerror = () => ask(byId("picture").src).catch((error) => (byId("preview-problem").textContent = error.message));
  draw();
}
