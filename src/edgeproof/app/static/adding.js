// Adding files, text and addresses.

import { announce, loadState, mainKind, state, ticked } from "./choices.js";
import { ask, byId, size } from "./dom.js";
import { PLACES, failures } from "./files.js";
import { chooseDocument } from "./settings.js";

const MOST_NAME_BYTES = 190;
const CLUTTER = /^(\.DS_Store|\._.*|\.git.*|\.cache|__MACOSX|Thumbs\.db|desktop\.ini)$/i;
const KINDS = ["variants", "samples", "documents"];
// One addition at a time, so that each knows what is new. Nothing starts meanwhile.
let queue = Promise.resolve();
export let pending = 0;

/** A name that every system can store, with the same extension. */
function plainName(name) {
  const plain = name.toWellFormed().replace(/^\.|[/\\:*?"<>|\0-\x1f]/g, "_");
  const [, stem, suffix = ""] = /^(.*?)(\.\w{1,12})?$/s.exec(plain), letters = [...stem];
  while (new Blob([...letters, suffix]).size > MOST_NAME_BYTES) letters.pop();
  return letters.join("") + suffix;
}

/** Copies each file on its own, so that one that fails costs no other. */
async function copy(files, role) {
  const batch = crypto.randomUUID().slice(0, 8), taken = new Set(), problems = [], remarks = [];
  let copied = 0;
  for (const [k, file] of files.entries()) {
    const parts = file.webkitRelativePath ? file.webkitRelativePath.split("/") : [file.name];
    if (parts.some((part) => CLUTTER.test(part))) continue;
    let name = parts.map(plainName).join("/");
    while (taken.has(name.toLowerCase())) name = name.replace(/(\.\w+)?$/, "_$1");
    taken.add(name.toLowerCase());
    byId(`${PLACES[role]}-remark`).textContent = `Copying ${k + 1} of ${files.length}…`;
    try {
      if (file.size > state.most_upload_bytes) {
        throw new Error(`It is over ${size(state.most_upload_bytes)}. Start the app with it instead: \`edgeproof serve FILE\`.`);
      }
      await ask(`uploads/${batch}/${role}/${name.split("/").map(encodeURIComponent).join("/")}`, "PUT", file);
      copied += 1;
      if (name !== parts.join("/")) remarks.push(`${parts.join("/")} was stored as ${name}.`);
    } catch (error) {
      problems.push(`${file.name} was not added. ${error.message}`);
    }
  }
  if (copied) remarks.push(...(await ask(`uploads/${batch}`, "POST")).remarks);
  return { problems, remarks };
}

/** What is new gets ticked, but for a catalog's many variants. `field` is the setting that a new document is for. */
async function add(role, work, field) {
  const known = new Set([...KINDS, "unusable"].flatMap((kind) => state[kind].map((each) => each.id)));
  const { problems, remarks = [] } = await work().catch((error) => ({ problems: [error.message] }));
  failures[role] = problems;
  await loadState();
  const [variants, samples, documents, unusable] = [...KINDS, "unusable"].map((kind) => state[kind].filter((each) => !known.has(each.id)));
  variants.filter((each) => !each.family).forEach((each) => ticked.variants.add(each.id));
  // The text files that come with a model are seldom its inputs.
  mainKind(samples.filter((each) => role === "inputs" || each.holds !== "text")).forEach((each) => ticked.samples.add(each.id));
  if (field && documents.length) chooseDocument(field, documents[0].id);
  if (![variants, samples, documents, unusable, problems, remarks].some((list) => list.length)) remarks.push("That held nothing new to use.");
  byId(`${PLACES[role]}-remark`).textContent = remarks.join(" ");
}

function adding(role, work, field) {
  pending += 1;
  announce();
  queue = queue.then(() => add(role, work, field)).catch((error) => (failures[role] = [error.message])).finally(() => {
    pending -= 1;
    announce();
  });
}

export function watchPicker(picker, role, field) {
  picker.onchange = () => {
    const files = [...picker.files];
    picker.value = "";
    if (files.length) adding(role, () => copy(files, role), field);
  };
  picker.onchange(); // Files may have been picked while the page still waited for the app.
}

export function watchAdding() {
  for (const [place, role] of [["model", "model"], ["sample", "inputs"]]) {
    watchPicker(byId(`${place}-files`), role);
    watchPicker(byId(`${place}-folder`), role);
  }
  watchPicker(byId("label-folder"), "labels", "labels");
  for (const { name } of state.fields.filter((each) => each.control === "file")) watchPicker(byId(`${name}-file`), "labels", name);
  byId("add-address").onclick = () => adding("model", () => ask("addresses", "POST", byId("address").value));
  byId("address").onkeydown = ({ key }) => void (key === "Enter" && byId("add-address").click());
  byId("type-text").onclick = () => ((byId("typing").hidden = false), byId("text").focus());
  byId("add-text").onclick = () => {
    const text = byId("text").value.trim();
    if (text) adding("inputs", () => copy([new File([`${text}\n`], "typed.txt")], "inputs"));
    byId("typing").hidden = true;
  };
}
