// The settings' fields, which the app declares, and the links to them from messages.

import { announce, command, state } from "./choices.js";
import { button, byId, fill, make } from "./dom.js";
import { region, setRegion } from "./region.js";

const SECTIONS = { Inputs: "inputs-section", Routes: "routes-section" };
const DEFAULTS = { keep_inputs: true };
// The others are shown on request, or once they are ticked.
const COMMON_PRECISIONS = ["fp16", "int8", "int8-dynamic", "int4"];
const HINTS = {
  to: { run: "also make and compare these", tune: "the winner has one of these", convert: "to make" },
  precision: { run: "also make and compare these", tune: "to try; without any, those that may gain", convert: "without any, the source's own" },
};
let allPrecisions = false;

const control = (name) => byId("form").elements[name];
const boxes = (name) => [...byId(`field-${name}`).querySelectorAll("input")];
const isMore = (field) => !byId(`${field.place}-fields`) && field.control !== "region";

function several({ name, label, options }) {
  const chips = Object.keys(options).map((value) => make("label", { className: "tick" }, make("input", { type: "checkbox", name, value }), value));
  const more = name === "precision" && button("more…", () => ((allPrecisions = true), announce()), { className: "quiet", id: "more-precisions" });
  return make("fieldset", {}, make("legend", {}, label, make("span", { id: `hint-${name}` })), ...chips, more);
}

function fieldElement(field) {
  const { name, label, hint, options } = field;
  if (field.control === "several") return several(field);
  if (field.control === "switch") {
    return make("label", { className: "tick" }, make("input", { type: "checkbox", name, checked: DEFAULTS[name] ?? false }), label);
  }
  if (field.control === "text") return make("label", {}, label, make("input", { type: "text", name, placeholder: hint, autocomplete: "off" }));
  const choices = Object.entries(options).map(([value, text]) => new Option(text, value));
  const select = make("label", {}, label, make("select", { name }, new Option(hint, ""), ...choices));
  if (field.control === "choice") return select;
  const picker = make("input", { type: "file", id: `${name}-file`, ariaLabel: `Add a file for ${label}` });
  return make("div", { className: "with-button" }, select, make("label", { className: "button" }, "Add…", picker));
}

export function buildFields() {
  const fields = state.fields.filter((field) => field.control !== "region");
  for (const [place, members] of Map.groupBy(fields, (field) => field.place)) {
    const elements = members.map((field) => Object.assign(fieldElement(field), { id: `field-${field.name}` }));
    if (isMore(members[0])) byId("more-fields").append(make("div", {}, make("h3", {}, place), make("div", { className: "settings" }, ...elements)));
    else fill(`${place}-fields`, ...elements);
  }
  byId("reset").onclick = () => {
    state.fields.filter(isMore).forEach((field) => write(field, DEFAULTS[field.name]));
    announce();
  };
}

function listDocuments({ name, options }) {
  const select = control(name), chosen = select.value, fixed = 1 + Object.keys(options).length;
  const ids = state.documents.map((each) => String(each.id));
  if ([...select.options].slice(fixed).map((each) => each.value).join() === ids.join()) return;
  select.length = fixed;
  select.append(...state.documents.map((each) => new Option(each.name, each.id)));
  select.value = chosen in options || ids.includes(chosen) ? chosen : "";
}

export const chooseDocument = (name, id) => write(state.fields.find((field) => field.name === name), id);

function read(field) {
  if (field.control === "region") return region;
  if (field.control === "several") return boxes(field.name).filter((box) => box.checked).map((box) => box.value).join(",") || null;
  if (field.control === "switch") return control(field.name).checked;
  const text = control(field.name).value.trim();
  return field.control === "file" && /^\d+$/.test(text) ? Number(text) : text || null;
}

function write(field, value) {
  if (field.control === "region") return setRegion(value ? String(value).split(",").map(Number) : null);
  if (field.control === "switch") return (control(field.name).checked = Boolean(value));
  if (field.control === "several") return tickSeveral(field.name, value ? value.split(",") : []);
  if (field.control === "file") listDocuments(field);
  control(field.name).value = value ?? "";
}

/** A run from the command line may have a value that the page does not list, such as int8:backbone. */
function tickSeveral(name, values) {
  for (const value of values.filter((each) => !boxes(name).some((box) => box.value === each))) {
    boxes(name).at(-1).parentNode.after(make("label", { className: "tick" }, make("input", { type: "checkbox", name, value }), value));
  }
  boxes(name).forEach((box) => (box.checked = values.includes(box.value)));
}

export const readFields = () => Object.fromEntries(state.fields.map((field) => [field.name, read(field)]));
export const writeFields = (form) => state.fields.forEach((field) => write(field, form[field.name] ?? DEFAULTS[field.name]));

export function drawFields() {
  for (const field of state.fields.filter((each) => each.control !== "region")) {
    byId(`field-${field.name}`).hidden = !field.commands.includes(command());
    if (field.control === "file") listDocuments(field);
    if (field.name in HINTS) byId(`hint-${field.name}`).textContent = `: ${HINTS[field.name][command()]}`;
  }
  for (const box of boxes("precision")) box.parentNode.hidden = !(allPrecisions || box.checked || COMMON_PRECISIONS.includes(box.value));
  byId("more-precisions").hidden = allPrecisions;
  // What is set stays in sight while its field is folded away.
  const set = state.fields.filter((field) => isMore(field) && field.commands.includes(command()) && read(field) && !DEFAULTS[field.name]);
  byId("changed-settings").textContent = set.length ? `set: ${set.map((field) => field.label).join(", ")}` : "";
}

function reveal(element) {
  if (byId("more").contains(element)) byId("more").open = true;
  element.scrollIntoView({ block: "center" });
  (element.matches("section") ? element : element.querySelector("input, select")).focus({ preventScroll: true });
}

/** A message's parts, in which the quoted label of a field leads to that field. */
export function linked(text) {
  return text.split(/(“[^”]+”)/).map((part) => {
    const label = part.slice(1, -1), field = state.fields.find((each) => each.label === label);
    const element = part.startsWith("“") && (Object.hasOwn(SECTIONS, label) ? byId(SECTIONS[label]) : field && byId(`field-${field.name}`));
    const onclick = (event) => (event.preventDefault(), reveal(element));
    return element ? make("a", { className: "link", href: `#${element.id}`, onclick }, part) : part;
  });
}
