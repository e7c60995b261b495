// One group's results: its advice, and each row with what bears on its verdict.

import { button, make } from "./dom.js";
import { linked } from "./settings.js";

// By key, so that a redraw during a run leaves them open.
const opened = new Set();

export function folded(key, summary, ...children) {
  const details = make("details", { open: opened.has(key) }, make("summary", {}, summary), ...children);
  details.ontoggle = () => opened[details.open ? "add" : "delete"](key);
  return details;
}

export const bullets = (lines) => make("ul", {}, ...lines.map((text) => make("li", {}, ...linked(text))));

/** A button asks the page to run a form, by an event. */
export const runAgain = ({ label, form }) =>
  button(label, () => document.dispatchEvent(new CustomEvent("again", { detail: form })), { className: "fix" });

export const remark = ({ text, kind, fixes }) =>
  make("div", { className: `remark ${kind}` }, make("p", {}, ...linked(text)), ...fixes.map(runAgain));

function speedCell(row, fastest) {
  if (!row.speed) return make("td", { className: "speed" });
  const [speed, interval] = row["speed-up"].split(" ");
  const bar = make("i", { className: "bar" });
  bar.style.width = `${(100 * row.speed) / fastest}%`;
  return make("td", { className: "speed" }, `${speed}× `, make("span", { className: "hint" }, interval ?? "rough"), bar);
}

function rowOf(row, key, fastest, unit) {
  const verdict = row.verdict.toLowerCase(), isDoubtful = verdict === "pass" && row.doubts.length > 0;
  const more = [...row.evidence, ...row.more];
  const figures = make("tr", { className: "figures" },
    make("td", { className: "index hint" }, row["#"]),
    make("td", { className: "candidate" }, make("b", {}, row.variant), " ", make("code", {}, row.route)),
    make("td", { className: "pace" }, make("span", { className: "number" }, row.pace), row.pace !== "-" && make("small", {}, ` ${unit}`)),
    speedCell(row, fastest),
    make("td", { className: "verdict" }, verdict));
  const about = make("td", { colSpan: 5 },
    row.doubts.length > 0 && make("p", { className: "doubts" }, `${isDoubtful ? "A weak pass:" : "Judged with"} ${row.doubts.join(", ")}`),
    make("p", { className: "hint" }, row.facts.join(" · ")),
    ...row.remarks.map(remark),
    more.length > 0 && folded(`${key}/${row["#"]}`, "Checks and notes", bullets(more)));
  const className = ["result", verdict, isDoubtful && "doubtful", row.best && "best"].filter(Boolean).join(" ");
  return make("tbody", { className }, figures, make("tr", { className: "about" }, about));
}

const fileLine = ({ label, file, inputs }) =>
  make("li", {}, make("b", {}, label), ` ${file}`, ...inputs.map((text) => make("small", {}, text)));

export function groupOf(group, key, several) {
  const fastest = Math.max(1, ...group.rows.map((row) => row.speed ?? 0)), best = group.rows.find((row) => row.best);
  const [pace, unit] = group.generates ? ["decoding", "tok/s"] : ["p50", "ms"];
  const isTimed = group.rows.some((row) => row.pace !== "-");
  const headings = Object.entries({ index: "#", candidate: "candidate", pace, speed: "speed-up, 95% interval", verdict: "verdict" });
  return make("div", {},
    several && make("h3", {}, `${group.name}: ${group.data}`),
    group.advice && make("p", { className: `advice ${best && !best.doubts.length ? "found" : ""}` }, ...linked(group.advice)),
    make("div", { className: "row" }, ...group.fixes.map(runAgain)),
    make("table", { className: isTimed ? "" : "untimed" },
      make("thead", {}, make("tr", {}, ...headings.map(([className, text]) => make("th", { className }, text)))),
      ...group.rows.map((row) => rowOf(row, key, fastest, unit))),
    group.remarks.length > 0 && make("h3", {}, "For all rows"),
    ...group.remarks.map(remark),
    group.files.length > 0 && make("h3", {}, "The files, and what they were fed"),
    make("ul", { className: "files" }, ...group.files.map(fileLine)),
    group.more.length > 0 && folded(`${key}/more`, "More notes", bullets(group.more)));
}
