// What the app offers, and what of it is ticked.

import { ask, byId } from "./dom.js";

export let state = { variants: [], samples: [], documents: [], unusable: [], routes: [], fields: [], runs: [] };
// Without a route, a search or a conversion chooses its own.
export const ticked = { variants: new Set(), samples: new Set(), routes: { run: new Set(), tune: new Set(), convert: new Set() } };
let chosenBaseline = null;

/** Tells the page that a choice has changed. */
export const announce = () => document.dispatchEvent(new Event("choice"));
export const command = () => byId("form").elements.command.value;

export async function loadState() {
  state = await ask("state");
  for (const kind of ["variants", "samples"]) {
    const offered = new Set(state[kind].map((each) => each.id));
    ticked[kind] = new Set([...ticked[kind]].filter((id) => offered.has(id)));
  }
}

/** The width of a variant's numbers. An address tells it only by its name. A PyTorch source comes before its exports. */
export function bits({ format, precision, name }) {
  if (format === "torch") return 33;
  const words = precision || name.split("/").pop().replace(/quant/i, "int8");
  const widths = [...words.matchAll(/(?:^|[^a-z]|u)(?:int|fp|bf|f|i?q)(\d+)/gi)].map((found) => Number(found[1]));
  return widths.length ? Math.min(...widths) : 31;
}

export const setBaseline = (id) => (chosenBaseline = id);

/** The ticked variants, with the baseline first: the one that the user chose, or else the most precise. */
export function tickedVariants() {
  const all = [...ticked.variants].map((id) => state.variants.find((each) => each.id === id));
  const baseline = all.find((each) => each.id === chosenBaseline) ?? all.toSorted((a, b) => bits(b) - bits(a))[0];
  if (!baseline) return [];
  return command() === "run" ? [baseline, ...all.filter((each) => each !== baseline)] : [baseline];
}

export const tickedSamples = () => state.samples.filter((each) => ticked.samples.has(each.id));

/** Of samples that came together, those that are inputs. Text beside other inputs holds their labels. */
export function mainKind(samples) {
  const kind = ["image", "array", "sound", "raw", "text"].find((holds) => samples.some((each) => each.holds === holds));
  return samples.filter((each) => each.holds === kind);
}
