// The lists of models, inputs and documents.

import { announce, bits, command, loadState, mainKind, setBaseline, state, ticked, tickedSamples, tickedVariants } from "./choices.js";
import { ask, button, byId, counted, fill, make, size, titled } from "./dom.js";
import { linked } from "./settings.js";

const NOUNS = { image: "image", sound: "audio file", text: "text file", array: "array file", raw: "raw file" };
// Where the problems of each kind of upload are shown.
export const PLACES = { model: "model", inputs: "sample", labels: "label" };
// The problems that the app does not know of, since the file never reached it.
export const failures = { model: [], inputs: [], labels: [] };
const openFolders = new Set();

function removing(name, offers, role) {
  if (!offers.every((each) => each.removable)) return null;
  const remove = async () => {
    failures[role] = await ask("remove", "POST", offers.map((each) => each.id)).then(() => [], (error) => [error.message]);
    byId(`${PLACES[role]}-remark`).textContent = "";
    await loadState();
    announce();
  };
  return button("×", remove, { className: "quiet remove", ariaLabel: `Remove ${name}`, title: "Remove the app's copy" });
}

function line(box, text, ...buttons) {
  return make("div", { className: "line" }, make("label", { className: "tick" }, box, ...text), ...buttons);
}

function tickBox(id, kind, offers) {
  const count = offers.filter((each) => ticked[kind].has(each.id)).length;
  const box = make("input", { type: "checkbox", id, checked: count === offers.length });
  box.indeterminate = count > 0 && !box.checked;
  box.onchange = () => {
    offers.forEach((each) => ticked[kind][box.checked ? "add" : "delete"](each.id));
    announce();
  };
  return box;
}

function variantLine(variant, chosen) {
  const choose = () => {
    ticked.variants.add(variant.id);
    setBaseline(variant.id);
    announce();
  };
  const id = `variants-${variant.id}`, compares = command() === "run", isFirst = variant === chosen[0];
  const box = compares ? tickBox(id, "variants", [variant]) : make("input", { type: "radio", id, checked: isFirst, onchange: choose });
  const hasBaseline = compares && variant.catalog === null;
  const text = titled(variant.name, hasBaseline && isFirst && "baseline", variant.precision, size(variant.bytes));
  const promote = hasBaseline && !isFirst && chosen.includes(variant) && button("Make baseline", choose, { className: "quiet" });
  return line(box, text, promote, removing(variant.catalog === null ? variant.name : "its catalog", [variant], "model"));
}

function drawVariants() {
  const chosen = tickedVariants();
  fill("variants", ...state.variants.flatMap((variant, k) => [
    variant.family !== (state.variants[k - 1]?.family ?? "") && make("h3", {}, variant.family || "Files"),
    variantLine(variant, chosen),
  ]));
  const finer = chosen.find((each) => each.catalog === null && each.precision && bits(each) >= 2 * bits(chosen[0]));
  byId("baseline-warning").textContent = finer ? `${finer.name} is more precise than the baseline, and would be judged against it.` : "";
}

function sampleLine(sample) {
  const box = tickBox(`samples-${sample.id}`, "samples", [sample]);
  return line(box, titled(sample.name, size(sample.bytes)), removing(sample.name, [sample], "inputs"));
}

function folderLines(folder, samples) {
  const inputs = mainKind(samples), isOpen = openFolders.has(folder);
  const toggle = () => (openFolders[isOpen ? "delete" : "add"](folder), announce());
  const inside = state.documents.filter((each) => each.removable && each.name.startsWith(`${folder}/`));
  const heading = line(
    tickBox(`folder-${samples[0].id}`, "samples", inputs),
    titled(`${folder}/`, counted(inputs.length, NOUNS[inputs[0].holds])),
    button(isOpen ? "Hide files" : "Show files", toggle, { className: "quiet", id: `open-${samples[0].id}` }),
    removing(folder, [...samples, ...inside], "inputs"));
  return [heading, ...(isOpen ? samples.map(sampleLine) : [])];
}

function drawSamples() {
  const folders = [...Map.groupBy(state.samples, (each) => each.folder)];
  fill("samples", ...folders.flatMap(([folder, samples]) => (folder ? folderLines(folder, samples) : samples.map(sampleLine))));
  byId("tick-all").hidden = state.samples.length < 2;
  byId("tick-all").textContent = ticked.samples.size ? "Tick none" : "Tick all";
  const count = tickedSamples().length;
  byId("inputs-hint").className = count ? "hint" : "warning";
  byId("inputs-hint").textContent = count
    ? `${counted(count, "file")} ticked. The more they are like your real data, the more a pass proves.`
    : "Add images, video, audio, text or arrays. Without any, data is generated, which can hide faults.";
}

function drawDocuments() {
  const samples = new Set(state.samples.map((each) => each.name));
  const listed = state.documents.filter((each) => each.removable && !samples.has(each.name));
  fill("documents", ...listed.map((each) => make("div", { className: "line hint" }, ...titled(each.name), removing(each.name, [each], "labels"))));
}

export function drawFiles() {
  drawVariants();
  drawSamples();
  drawDocuments();
  for (const [role, place] of Object.entries(PLACES)) {
    const unusable = state.unusable.filter((each) => each.role === role);
    fill(`${place}-problem`,
      ...failures[role].map((text) => make("p", {}, ...linked(text))),
      ...unusable.map((each) => make("div", { className: "line" },
        make("p", { className: "name" }, ...linked(each.problem)), removing(each.name, [each], role))));
  }
}

byId("tick-all").onclick = () => {
  ticked.samples = new Set(ticked.samples.size ? [] : mainKind(state.samples).map((each) => each.id));
  announce();
};
