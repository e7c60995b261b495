// The runtimes tell where operators ran only on the console, so it is read from before they are imported.

const MOST_LINES = 2_000_000;
let lines = [];
let latestError = null;

for (const level of ["log", "info", "debug", "warn", "error"]) {
  console[level] = (...words) => {
    const line = words.join(" ").replace(/\x1b\[[\d;]*m/g, "");
    if (lines.length < MOST_LINES) lines.push(line);
    if (level === "error" && /error|fail/i.test(line)) latestError = line;
  };
}

export const lastError = () => latestError;

export function take() {
  const taken = lines;
  lines = [];
  return taken;
}
