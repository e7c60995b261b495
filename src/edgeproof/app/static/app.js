// The form as a whole: the command that it makes, and starting it.

import { pending, watchAdding } from "./adding.js";
import { announce, command, loadState, mainKind, setBaseline, state, ticked, tickedSamples, tickedVariants } from "./choices.js";
import { ask, byId, fill, make, titled } from "./dom.js";
import { drawFiles } from "./files.js";
import { preview, watchRegion } from "./region.js";
import { follow } from "./results.js";
import { drawRoutes, tickedRoutes } from "./routes.js";
import { buildFields, drawFields, linked, readFields, writeFields } from "./settings.js";

const PURPOSES = {
  run: "Times the ticked variants of one model on each route, and checks them against the baseline.",
  tune: "Searches routes and precisions for one model, and hands back the best file that passes.",
  convert: "Makes other formats of an ONNX or PyTorch model, and keeps the files that match it.",
};
// The link is new at every start of the app, as are the ids.
const SAVED = location.pathname;
let latestChange = 0, isValid = false, isBusy = false, shownRun = null;

function form() {
  return {
    command: command(),
    variants: tickedVariants().map((each) => each.id),
    samples: tickedSamples().map((each) => each.id),
    routes: tickedRoutes(),
    ...readFields(),
  };
}

function putInForm(chosen) {
  byId("form").elements.command.value = chosen.command;
  for (const kind of ["variants", "samples"]) {
    const offered = new Set(state[kind].map((each) => each.id));
    ticked[kind] = new Set(chosen[kind].filter((id) => offered.has(id)));
  }
  // The default routes of other formats stay ticked, for the next model.
  const formats = state.variants.filter((each) => ticked.variants.has(each.id)).map((each) => each.format).concat(chosen.to?.split(",") ?? []);
  const others = state.routes.filter((choice) => choice.ticked && chosen.command === "run" && !formats.includes("torch") && !choice.formats.some((each) => formats.includes(each)));
  ticked.routes[chosen.command] = new Set([...chosen.routes, ...(formats.length ? others : []).map((choice) => choice.route)]);
  setBaseline(chosen.variants[0]);
  writeFields(chosen);
}

function save() {
  const routes = Object.entries(ticked.routes).map(([name, each]) => [name, [...each]]);
  sessionStorage.setItem(SAVED, JSON.stringify({ form: form(), routes, shownRun }));
}

function restore() {
  const saved = JSON.parse(sessionStorage.getItem(SAVED));
  if (saved) {
    putInForm(saved.form);
    saved.routes.forEach(([name, each]) => (ticked.routes[name] = new Set(each)));
    shownRun = state.runs.includes(saved.shownRun) ? saved.shownRun : null;
    return;
  }
  ticked.routes.run = new Set(state.routes.filter((choice) => choice.ticked).map((choice) => choice.route));
  // With one model on offer, there is nothing to choose. Earlier uploads count only if the app was given no model.
  const given = state.variants.filter((each) => !each.removable), models = given.length ? given : state.variants;
  if (models.length === 1) {
    ticked.variants = new Set([models[0].id]);
    ticked.samples = new Set(mainKind(state.samples.filter((each) => !each.removable)).map((each) => each.id));
  }
}

function pastRun(name) {
  const [, year, month, day, hour, minute, title] = /^(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)\d\d-(.*)/.exec(name) ?? [];
  const children = titled(title ?? name, state.run_states[name], year && `${year}-${month}-${day} ${hour}:${minute}`);
  const properties = { className: "tick quiet", disabled: isBusy, ariaCurrent: String(name === shownRun), onclick: () => open(name) };
  return make("button", properties, ...children);
}

function drawRuns() {
  byId("start").disabled = !isValid || isBusy || pending > 0;
  byId("past").hidden = !state.runs.length;
  fill("runs", ...state.runs.map(pastRun));
}

function draw() {
  const focused = document.activeElement.id;
  byId("purpose").textContent = PURPOSES[command()];
  drawFiles();
  drawFields();
  drawRoutes();
  drawRuns();
  preview(tickedSamples().find((each) => each.kind !== "other") ?? null);
  if (focused) byId(focused)?.focus({ preventScroll: true });
}

async function checkForm() {
  const mine = ++latestChange;
  save();
  const reply = await ask("command", "POST", form()).catch((error) => ({ problem: error.message }));
  if (mine !== latestChange) return;
  isValid = Boolean(reply.command);
  byId("start").disabled = !isValid || isBusy || pending > 0;
  byId("equal").hidden = !isValid;
  byId("command").textContent = reply.command ?? "";
  fill("form-problem", ...linked(reply.problem ?? ""));
}

function open(name) {
  shownRun = name;
  save();
  drawRuns();
  return follow(name, () => byId("run").scrollIntoView({ block: "nearest" }));
}

/** `begin` gives the name of the run that it started. */
async function carryOut(begin) {
  if (isBusy) return;
  isBusy = true;
  drawRuns();
  try {
    await open((await begin()).name);
    await loadState();
    isBusy = false;
    announce();
  } catch (error) {
    isBusy = false;
    drawRuns();
    latestChange += 1; // So that no late answer about the form hides this.
    fill("form-problem", ...linked(error.message));
    byId("form-problem").scrollIntoView({ block: "nearest" });
  }
}

const start = () => carryOut(() => ask("runs", "POST", form()));

function listen() {
  const on = (name, handle) => document.addEventListener(name, ({ detail }) => handle(detail));
  on("choice", () => (draw(), checkForm()));
  on("reuse", (chosen) => (putInForm(chosen), announce(), byId("form").scrollIntoView()));
  on("again", (chosen) => (putInForm(chosen), announce(), start()));
  on("resume", (name) => carryOut(() => ask(`runs/${encodeURIComponent(name)}/resume`, "POST")));
  // The second click of a double click would land on whatever has taken the button's place.
  document.addEventListener("click", (event) => {
    if (event.detail > 1 && event.target.closest("button")) event.stopPropagation();
  }, { capture: true });
  // Typing redraws no list, or the click that ends it would be lost.
  byId("form").oninput = ({ target }) => {
    if (target.name) target.type === "text" ? (drawFields(), checkForm()) : announce();
  };
  byId("form").onsubmit = (event) => event.preventDefault();
  byId("copy").onclick = () => navigator.clipboard.writeText(byId("command").textContent);
  byId("stop").onclick = () => ask("stop", "POST").catch((error) => fill("run-problem", error.message));
  byId("start").onclick = start;
}

try {
  await loadState();
  buildFields();
  restore();
  listen();
  watchRegion();
  watchAdding();
  announce();
  if (state.running) carryOut(() => ({ name: state.running }));
  else if (shownRun) follow(shownRun);
} catch (error) {
  byId("app-problem").textContent = error.message;
}
