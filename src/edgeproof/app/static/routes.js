// The routes, of which only those that read a ticked model, or a format to be made, can be ticked.

import { announce, command, state, ticked, tickedVariants } from "./choices.js";
import { byId, fill, make } from "./dom.js";
import { readFields } from "./settings.js";

const LINKED = ",browser=link";
const HINTS = {
  run: "The runtimes and devices to compare.",
  tune: "Without any, the search tries those that suit the model.",
  convert: "Without any, each file is checked on its format's own runtime.",
};
let showsAll = false;

function usable() {
  const own = tickedVariants().flatMap(({ format }) => (format === "torch" ? ["torch", "onnx"] : [format]));
  const made = readFields().to?.replace("edgetpu", "tflite").split(",") ?? [];
  const formats = command() !== "run" && made.length ? made : [...own, ...made];
  const reads = (choice) => !own.length || formats.some((format) => choice.formats.includes(format));
  return state.routes.filter((choice) => reads(choice) && (command() === "run" || !choice.route.endsWith(LINKED)));
}

/** In the order of ticking, since the first row is the one that speed-ups are relative to. */
export function tickedRoutes() {
  const able = new Set(usable().map((choice) => choice.route));
  return [...ticked.routes[command()]].filter((route) => able.has(route));
}

function chip(choice, able) {
  const routes = ticked.routes[command()], disabled = !able.includes(choice);
  const box = make("input", { type: "checkbox", id: `routes-${choice.route}`, checked: routes.has(choice.route) && !disabled, disabled });
  box.onchange = () => (routes[box.checked ? "add" : "delete"](choice.route), announce());
  const title = disabled ? "It cannot run this model here." : "";
  return make("label", { className: "tick", title }, box, make("code", {}, choice.route.replace(LINKED, "")));
}

export function drawRoutes() {
  const able = usable(), chosen = tickedRoutes();
  const shown = showsAll ? state.routes : able.filter((choice) => !choice.extra || chosen.includes(choice.route));
  fill("routes", ...[...Map.groupBy(shown, (choice) => choice.heading)].map(([heading, choices]) =>
    make("fieldset", {}, make("legend", {}, heading), ...choices.map((choice) => chip(choice, able)))));
  byId("routes-hint").textContent = able.length ? HINTS[command()] : "No installed runtime reads this model. `edgeproof doctor` says how to get one.";
  byId("more-routes").textContent = showsAll ? "Show fewer" : "Show all";
}

byId("more-routes").onclick = () => ((showsAll = !showsAll), drawRoutes());
