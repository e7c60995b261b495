// Shows one run, and follows it while it lasts.

import { ask, button, byId, fill, make } from "./dom.js";
import { bullets, folded, groupOf, remark, runAgain } from "./rows.js";
import { linked } from "./settings.js";

const POLL_MS = 700;
const DOWNLOADS = { "result.json": "JSON", "rows.csv": "CSV", "calls.csv": "Every inference", "inputs.zip": "Prepared inputs" };
const STATES = {
  "running elsewhere": "Running outside this app",
  done: "Done",
  incomplete: "Done, but some rows crashed or timed out",
  stopped: "Stopped",
  "cut short": "Cut short",
  killed: "Killed",
  failed: "Failed",
};
const ENDED_EARLY = ["stopped", "cut short", "killed", "failed"];
let following = null, drawn = "";

const tell = (name, detail) => document.dispatchEvent(new CustomEvent(name, { detail }));
const keepPage = (event) => event.preventDefault();

/** The run's own page does the work, in a frame. Leaving would lose the row, so the browser asks first. */
function lendThisBrowser(link) {
  window[link ? "addEventListener" : "removeEventListener"]("beforeunload", keepPage);
  if (!link) return fill("browser");
  if (byId("browser").firstChild?.src === link) return;
  const allow = "cross-origin-isolated; screen-wake-lock";
  fill("browser",
    make("iframe", { src: link, allow, title: "This browser's part in the run" }),
    make("p", { className: "warning" }, "Reloading or closing this page loses the rows that run in it."));
}

function showProgress(view) {
  const kept = ENDED_EARLY.includes(view.state) && view.groups.length ? "; what was measured is kept" : "";
  const ended = view.state ? STATES[view.state] + kept : "";
  byId("doing").textContent = !view.running ? ended : view.stopping ? "Stopping" : view.doing;
  byId("doing").className = ["killed", "failed"].includes(view.state) ? "problem" : "hint";
  byId("progress").hidden = byId("stop").hidden = !view.running;
  byId("stop").disabled = Boolean(view.stopping);
  byId("progress").value = view.share ?? 0;
  byId("said").replaceChildren(...linked(view.said ?? ""));
  lendThisBrowser(view.running && view.link);
}

function winnerLine(winner, place) {
  const link = (part, text, className) => make("a", { className, href: `${place}winners/${winner.row}/${part}`, download: "" }, text);
  return make("div", { className: "row winner" },
    link("model", `Download ${winner.name}${winner.has_weights ? " and its weights" : ""}`, "button primary"),
    winner.has_extras && link("all", "With a script that runs it", "button"),
    make("span", { className: "hint" }, `row ${winner.row}: ${winner.about}`),
    winner.doubts.length > 0 && make("span", { className: "doubts" }, `A weak pass: ${winner.doubts.join(", ")}`));
}

function searchParts({ name, search }) {
  if (!search) return [];
  return [
    make("h3", {}, "The search"),
    make("p", { className: "hint" }, search.headline),
    ...search.offers.map(remark),
    folded(`${name}/tried`, "All that it tried", bullets(search.tried)),
  ];
}

function originParts(view) {
  if (!view.command) return view.state ? [make("p", { className: "hint" }, "Its command was not recorded.")] : [];
  const copy = button("Copy", () => navigator.clipboard.writeText(view.command), { className: "quiet" });
  return [
    make("div", { className: "row spread" }, make("span", { className: "hint" }, view.rebuilt ? "Its command, rebuilt from its plan" : "Its command"), copy),
    make("pre", { id: "run-command" }, view.command),
    make("p", { className: "hint" }, view.to_finish),
    make("p", { className: "hint" }, view.no_form),
    make("div", { className: "row" },
      view.resumable && button("Finish it", () => tell("resume", view.name), { className: "fix" }),
      view.form && view.state !== "failed" && runAgain({ label: "Run it again as it was", form: view.form }),
      view.form && button("Put its settings in the form", () => tell("reuse", view.form))),
  ];
}

function showResults(view) {
  const place = `runs/${encodeURIComponent(view.name)}/`, [first] = view.groups;
  byId("run-name").textContent = view.groups.length === 1 ? `${first.name}: ${first.data}` : view.name.replace(/^\d{8}-\d{6}-/, "");
  fill("run-problem", view.problem && make("p", {}, ...linked(view.problem)), ...(view.fixes ?? []).map(runAgain));
  fill("winners", ...(view.winners ?? []).map((winner) => winnerLine(winner, place)));
  fill("groups", ...view.groups.map((group, k) => groupOf(group, `${view.name}/${k}`, view.groups.length > 1)));
  fill("search", ...searchParts(view));
  const files = Object.entries(DOWNLOADS).filter(([file]) => file !== "inputs.zip" || view.inputs);
  const links = [
    make("a", { className: "button", href: `${place}report.html`, target: "_blank" }, "Open the report"),
    ...files.map(([file, text]) => make("a", { className: "button", href: place + file, download: `${view.name}-${file}` }, text)),
  ];
  fill("downloads", ...(view.running || !first ? [] : links));
  fill("origin", ...originParts(view));
}

function show(view) {
  byId("run").hidden = false;
  showProgress(view);
  // Only news is drawn, since drawing competes with what is being timed.
  const content = JSON.stringify({ ...view, doing: "", share: 0, said: "" });
  if (content !== drawn) showResults(view);
  drawn = content;
}

/** Shows a run until it ends or another is followed. `onShown` is called once it is on the page. */
export async function follow(name, onShown = () => {}) {
  const mine = (following = {});
  try {
    for (let view; following === mine && (!view || view.state.startsWith("running")); ) {
      const isFirst = !view;
      if (view) await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      view = await ask(`runs/${encodeURIComponent(name)}`);
      if (following === mine) show(view);
      if (isFirst) onShown();
    }
  } catch (error) {
    if (following === mine) show({ name, running: false, groups: [], problem: error.message });
  }
}
