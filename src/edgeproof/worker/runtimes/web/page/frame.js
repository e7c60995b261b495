// One session: one model on one runtime. Only this file reads the clock.

import * as gpu from "./gpu.js";
import * as log from "./log.js";
import { Unavailable } from "./wire.js";

let engine, spec, timedInputs;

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
    for (let call = rewarm ? -1 : 0; call < calls; call++) {
      const started = performance.now();
      const results = await engine.submit(timedInputs);
      const submitted = engine.readsBack ? performance.now() : 0;
      if (!engine.endsOnHost) await engine.read(results);
      const ended = performance.now();
      if (call < 0) continue;
      times.push(ended - started);
      if (engine.readsBack) submits.push(submitted - started);
    }
    return { times, submits };
  },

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
