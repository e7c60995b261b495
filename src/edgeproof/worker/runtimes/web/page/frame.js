// One session: one model on one runtime. Only this file reads the clock.

import * as gpu from "./gpu.js";
import * as log from "./log.js";
import { Unavailable } from "./wire.js";

let engine, spec, timedInputs;
let turn = Promise.resolve();

/** A model takes one call at a time, so calls queue for it. LiteRT.js can read one back while the next runs. */
async function call(inputs) {
  const sharesBuffers = spec.format === "onnx" && engine.readsBack;
  turn = turn.then(() => engine.submit(inputs)).then((results) => (sharesBuffers ? engine.read(results) : results));
  const results = await turn;
  if (!sharesBuffers && !engine.endsOnHost) await engine.read(results);
}

async function saturate(inputs, streams, seconds) {
  const prepared = Array.from({ length: streams }, () => engine.prepare(inputs));
  const began = performance.now();
  const stream = async (own) => {
    const times = [];
    for (let started = began; started - began < 1000 * seconds; started += times.at(-1)) {
      await call(own);
      times.push(performance.now() - started);
    }
    return times;
  };
  return { times: await Promise.all(prepared.map(stream)), ms: performance.now() - began, missed: 0, due: 0 };
}

async function pace(inputs, rate, seconds) {
  const period = 1000 / rate, due = Math.ceil(seconds * rate), times = [], began = performance.now();
  const now = () => performance.now() - began;
  for (let frame = 0; frame < due && now() < due * period; frame++) {
    // A timer fires up to 4 ms late, which a camera's callback does not.
    if (frame * period - now() > 6) await new Promise((resolve) => setTimeout(resolve, frame * period - now() - 5));
    while (now() < frame * period);
    await call(inputs);
    times.push(now() - frame * period);
  }
  return { times: [times], ms: Math.max(now(), due * period), missed: due - times.filter((ms) => ms <= period).length, due };
}

const requests = {
  async load(job) {
    spec = job.spec;
    if (!crossOriginIsolated) {
      throw new Unavailable("The page is not cross-origin isolated, so its clock is too coarse. Open it on localhost.");
    }
    if (spec.device === "webgpu") await gpu.requireAdapter();
    const { Engine } = await import(spec.format === "onnx" ? "./ort.js" : "./litert.js");
    engine = new Engine(spec);
    await engine.start();
    const started = performance.now();
    await engine.load();
    return { ms: performance.now() - started };
  },

  async reset() {
    await engine.load();
  },

  async infer({ inputs }) {
    return { outputs: await engine.read(await engine.submitChecked(engine.prepare(inputs))) };
  },

  async block({ inputs, calls, rewarm }) {
    if (inputs) timedInputs = engine.prepare(inputs);
    const times = [], submits = [];
    for (let done = rewarm ? -1 : 0; done < calls; done++) {
      const started = performance.now();
      const results = await engine.submit(timedInputs);
      const submitted = engine.readsBack ? performance.now() : 0;
      if (!engine.endsOnHost) await engine.read(results);
      const ended = performance.now();
      if (done < 0) continue;
      times.push(ended - started);
      if (engine.readsBack) submits.push(submitted - started);
    }
    return { times, submits };
  },

  drive: ({ inputs, streams, seconds, rate }) =>
    rate ? pace(engine.prepare(inputs), rate, seconds) : saturate(inputs, streams, seconds),

  describe: () => ({
    agent: navigator.userAgent,
    threads: engine.threads,
    adapter: spec.device === "webgpu" ? gpu.describe() : null,
  }),
  placement: ({ inputs }) => engine.placement(engine.prepare(inputs)),
  profile: ({ inputs, calls }) => engine.profile(engine.prepare(inputs), calls),
};

window.handle = async (job) => {
  try {
    const reply = await Promise.race([requests[job.request](job), gpu.lost]);
    await gpu.requireHealth();
    return reply ?? {};
  } catch (error) {
    // WebAssembly throws bare numbers, and prints the cause.
    const said = error instanceof Error ? error.message : `${log.lastError() ?? error}`;
    return { error: gpu.trouble() ?? said, kind: gpu.trouble() ? "failed" : error?.kind };
  }
};
