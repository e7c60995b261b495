// Takes jobs from the hub, one at a time, and runs each in its session's own frame, which has a fresh runtime.

import { decode, encode } from "./wire.js";

const DOING = { load: "loading a model", infer: "checking a model's answers", block: "timing", drive: "timing", profile: "profiling" };
const sessions = new Map();
const state = document.getElementById("state");
// Only news is drawn, since drawing competes with what is being timed.
const show = (text) => state.textContent === text || (state.textContent = text);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function open(number) {
  const frame = Object.assign(document.createElement("iframe"), { src: `${number}/` });
  const session = { frame, loaded: new Promise((resolve) => (frame.onload = resolve)) };
  session.ended = new Promise((resolve) => (session.end = () => resolve({ error: "The session was ended." })));
  document.body.append(frame);
  sessions.set(number, session);
  return session;
}

async function work(job) {
  const session = sessions.get(job.session) ?? open(job.session);
  // A browser slows down a page that nobody sees.
  if (job.request === "block" && document.hidden) {
    return { error: "The page was hidden while it was to be timed. Keep it in front, with the screen on." };
  }
  if (job.request in DOING) show(`is ${DOING[job.request]} in this browser. Keep this page in front.`);
  const done = session.loaded.then(() => session.frame.contentWindow.handle(job));
  return Promise.race([done, session.ended]).catch((error) => ({ error: String(error) }));
}

async function removeEndedSessions(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const number of lines) {
      sessions.get(number)?.end();
      sessions.get(number)?.frame.remove();
      sessions.delete(number);
    }
  }
}

async function serve() {
  let presence;
  while ((presence = await fetch("presence")).status === 409) {
    show("is already open in another tab.");
    await pause(500);
  }
  show("is measuring this browser. Keep this page in front.");
  navigator.wakeLock?.request("screen").catch(() => {});
  const parting = new AbortController();
  removeEndedSessions(presence.body).catch(() => {}).then(() => parting.abort());
  for (let body = new Uint8Array(); ; ) {
    const response = await fetch("next", { method: "POST", body, signal: parting.signal });
    if (!response.ok) return;
    const buffer = await response.arrayBuffer();
    const job = buffer.byteLength ? decode(buffer) : null;
    body = job ? encode({ ...(await work(job)), job: job.job }) : new Uint8Array();
  }
}

await serve().catch(() => {});
sessions.forEach((session) => session.frame.remove());
show("has finished. You can close this page.");
