// LiteRT.js.

import * as gpu from "./gpu.js";
import * as log from "./log.js";
import { Unavailable, Unsupported, bytesOf, download } from "./wire.js";

const HOLDERS = { "<f4": Float32Array, "<i4": Int32Array, "|u1": Uint8Array };
const DTYPES = { float32: "<f4", int32: "<i4", uint8: "|u1" };

/** For each of the signature's tensors, its place among ours. Without distinct names, the order is the file's. */
function orderOf(details, tensors) {
  const places = details.map(({ name }) => tensors.findIndex((tensor) => tensor.name === name));
  return places.includes(-1) || new Set(places).size < places.length ? details.map((_, k) => k) : places;
}

export class Engine {
  constructor(spec) {
    this.spec = spec;
    this.readsBack = this.onGpu = spec.device === "webgpu";
    this.threads = spec.threads;
  }

  /** All that is not the model's doing. */
  async start() {
    const odd = [...this.spec.inputs, ...this.spec.outputs].find(({ dtype }) => !DTYPES[dtype]);
    if (odd) throw new Unsupported(`LiteRT.js takes and gives only float32, int32 and uint8, not ${odd.dtype}.`);
    const folder = new URL("runtime/", location.href).href;
    this.litert = await import(folder + this.spec.entry);
    // Only the JSPI build can leave some operators to the CPU.
    const jspi = this.onGpu && (await this.litert.supportsFeature("jspi"));
    // Its threads look for their script beside the page unless told.
    if (this.threads > 1) self.Module = { mainScriptUrlOrBlob: folder + "litert_wasm_threaded_internal.js" };
    await this.litert.loadLiteRt(folder, { jspi, threads: this.threads > 1 });
    if (this.onGpu && !this.litert.getWebGpuDevice()) throw new Unavailable("LiteRT.js could not open the GPU.");
    this.bytes = await download("model/main");
  }

  async load() {
    const { device, precision, signature, inputs, outputs } = this.spec;
    log.take();
    this.model?.delete();
    this.model = await this.litert.loadAndCompile(this.bytes, {
      accelerator: device,
      cpuOptions: { numThreads: this.threads },
      gpuOptions: precision ? { precision: precision.replace("f", "fp") } : {},
    });
    this.said = log.take().join("\n");
    if (this.model.options.accelerator !== device) {
      throw new Unsupported("The GPU cannot take all of it, and without JSPI this browser would run it all on WebAssembly.");
    }
    this.runner = this.model.signatures[signature] ?? this.model;
    this.inputOrder = orderOf(this.runner.getInputDetails(), inputs);
    this.outputOrder = orderOf(this.runner.getOutputDetails(), outputs);
    this.runner.getInputDetails().forEach(({ shape }, k) => {
      const stored = Array.from(shape, Math.abs), wanted = inputs[this.inputOrder[k]].shape;
      if (`${stored}` !== `${wanted}`) throw new Unsupported(`LiteRT.js cannot resize an input from [${stored}] to [${wanted}].`);
    });
  }

  prepare(inputs) {
    return this.inputOrder.map((k) => ({ data: new HOLDERS[inputs[k].dtype](inputs[k].bytes.buffer), shape: inputs[k].shape }));
  }

  async submit(inputs) {
    const tensors = inputs.map(({ data, shape }) => new this.litert.Tensor(data, shape));
    const results = await this.runner.run(tensors);
    tensors.forEach((tensor) => tensor.delete());
    return results;
  }

  submitChecked(inputs) {
    return this.submit(inputs);
  }

  async read(results) {
    const outputs = [];
    for (const [k, tensor] of results.entries()) {
      const { dtype, layout } = tensor.type;
      const bytes = bytesOf(await tensor.data());
      outputs[this.outputOrder[k]] = { dtype: DTYPES[dtype], shape: Array.from(layout.dimensions), bytes };
      tensor.delete();
    }
    return outputs;
  }

  async call(inputs) {
    await this.read(await this.submit(inputs));
  }

  async placement(inputs) {
    if (!this.onGpu) return { left: 0, refused: [], halves: false };
    const { dispatches } = await gpu.count(() => this.call(inputs));
    const left = Number(/and the remaining (\d+) operations/.exec(this.said)?.[1] ?? 0);
    if (dispatches && !left && !this.model.isFullyAccelerated) throw new Error("LiteRT.js did not say what it left to the CPU.");
    const listed = /not supported by GPU delegate:\n([^]*?)\n\d+ operations/.exec(this.said)?.[1] ?? "";
    const refused = [...new Set(listed.split("\n").filter(Boolean).map((line) => line.split(":")[0].replace("CUSTOM ", "")))];
    return { dispatches, left, refused, halves: gpu.usesHalves };
  }

  async profile(inputs, calls) {
    if (!this.onGpu) throw new Error("LiteRT.js has no profiler for WebAssembly.");
    const runs = [];
    while (runs.length < calls) runs.push(await gpu.timeDispatches(() => this.call(inputs)));
    return { runs };
  }
}
