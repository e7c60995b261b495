// onnxruntime-web.

import * as gpu from "./gpu.js";
import * as log from "./log.js";
import { Unsupported, bytesOf, download } from "./wire.js";

// By NumPy's name: the runtime's name, and the array that holds it.
const TYPES = {
  "<f4": ["float32", Float32Array],
  "<f8": ["float64", Float64Array],
  "<f2": ["float16", Uint16Array],
  "|i1": ["int8", Int8Array],
  "|u1": ["uint8", Uint8Array],
  "|b1": ["bool", Uint8Array],
  "<i2": ["int16", Int16Array],
  "<u2": ["uint16", Uint16Array],
  "<i4": ["int32", Int32Array],
  "<u4": ["uint32", Uint32Array],
  "<i8": ["int64", BigInt64Array],
  "<u8": ["uint64", BigUint64Array],
};
const DTYPES = Object.fromEntries(Object.entries(TYPES).map(([dtype, [type]]) => [type, dtype]));
const CALLS_BEFORE_REPLAY = 2;

export class Engine {
  constructor(spec) {
    this.spec = spec;
    this.mode = spec.mode ?? "standard";
    this.onGpu = spec.device === "webgpu";
    this.readsBack = this.mode !== "standard";
    this.endsOnHost = !this.readsBack;
    this.checkedCalls = 0;
  }

  /** All that is not the model's doing. */
  async start() {
    this.ort = await import(new URL(`runtime/${this.spec.entry}`, location.href));
    this.ort.env.wasm.numThreads = this.spec.threads;
    this.model = await download("model/main");
    const sideFiles = this.spec.sideFiles.map(async (path, k) => ({ path, data: await download(`model/${k}`) }));
    this.externalData = await Promise.all(sideFiles);
    // The runtime compiles itself for its first session, even for one that fails.
    await this.ort.InferenceSession.create(new Uint8Array(1), this.options("standard")).catch(() => {});
    this.threads = this.ort.env.wasm.numThreads;
  }

  options(mode, more = {}) {
    // Given as a plain name, the provider would pass over graph capture. Listed with wasm, it would fall back to it.
    const webgpu = { name: "webgpu", preferredLayout: ["nhwc", "capture"].includes(mode) ? "NHWC" : "NCHW" };
    const options = { executionProviders: [this.onGpu ? webgpu : "wasm"], logSeverityLevel: 3, externalData: this.externalData };
    if (mode !== "standard") options.preferredOutputLocation = "gpu-buffer";
    if (mode === "capture") options.enableGraphCapture = true;
    return { ...options, ...more };
  }

  async load() {
    this.session = await this.ort.InferenceSession.create(this.model, this.options(this.mode));
    this.reader = new gpu.Reader();
  }

  prepare(inputs) {
    const values = inputs.map(({ dtype, shape, bytes, $strings }) => {
      if ($strings) return { type: "string", data: $strings, shape };
      const [type, Holder] = TYPES[dtype];
      // A copy to the GPU takes whole words.
      const padded = new Uint8Array(Math.ceil(bytes.length / 16) * 16);
      padded.set(bytes);
      return { type, shape, padded, data: new Holder(padded.buffer, 0, bytes.length / Holder.BYTES_PER_ELEMENT) };
    });
    return { values, onHost: this.feeds(values, ({ type, data, shape }) => new this.ort.Tensor(type, data, shape)) };
  }

  feeds(inputs, tensorOf) {
    const feeds = {};
    inputs.forEach((input, k) => (feeds[this.spec.inputs[k].tensor] = tensorOf(input, k)));
    return feeds;
  }

  // By input and shape.
  uploaded = {};

  upload = ({ type, shape, padded }, input) => {
    const k = `${input} ${shape}`;
    if (!this.uploaded[k]) {
      const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
      const buffer = gpu.device.createBuffer({ size: padded.length, usage });
      this.uploaded[k] = this.ort.Tensor.fromGpuBuffer(buffer, { dataType: type, dims: shape });
    }
    gpu.device.queue.writeBuffer(this.uploaded[k].gpuBuffer, 0, padded);
    return this.uploaded[k];
  };

  submit(inputs) {
    return this.session.run(this.readsBack ? this.feeds(inputs.values, this.upload) : inputs.onHost);
  }

  /** A replay reuses the bind groups that were captured. An ordinary run makes new ones. */
  async submitChecked(inputs) {
    if (this.mode !== "capture" || ++this.checkedCalls <= CALLS_BEFORE_REPLAY) return this.submit(inputs);
    const { bindGroups, results } = await gpu.count(() => this.submit(inputs));
    if (bindGroups) throw new Error("The runtime ignored graph capture: it encoded the graph again, and replayed nothing.");
    return results;
  }

  async read(results) {
    const tensors = this.spec.outputs.map(({ tensor }) => results[tensor]);
    const held = tensors.filter((tensor) => tensor.location === "gpu-buffer" && tensor.size);
    const sizeOf = (tensor) => tensor.size * Number(DTYPES[tensor.type].slice(2));
    const copies = held.length ? await this.reader.read(held.map((t) => ({ buffer: t.gpuBuffer, size: sizeOf(t) }))) : [];
    const outputs = tensors.map((tensor) => {
      if (tensor.type === "string") return { $strings: tensor.data, shape: tensor.dims };
      if (!DTYPES[tensor.type]) throw new Unsupported(`An output has the type ${tensor.type}.`);
      const bytes = copies[held.indexOf(tensor)] ?? (tensor.size ? bytesOf(tensor.data) : new Uint8Array());
      return { dtype: DTYPES[tensor.type], shape: tensor.dims, bytes };
    });
    if (this.mode !== "capture") held.forEach((tensor) => tensor.dispose());
    return outputs;
  }

  placement(inputs) {
    return this.traced(inputs, 1, { graphOptimizationLevel: this.onGpu ? "extended" : "all" });
  }

  async profile(inputs, calls) {
    // The JSEP build has GPU times of its own, in nanoseconds. They are put as the native build puts them.
    const kernels = [];
    const ondata = ({ kernelName, kernelType, programName, startTime, endTime }) =>
      kernels.push({ cat: "Api", name: `${kernelName}&${kernelType}&${programName}`, dur: (endTime - startTime) / 1000 });
    if (this.spec.build === "jsep") this.ort.env.webgpu.profiling = { mode: "default", ondata };
    const { events } = await this.traced(inputs, calls);
    await gpu.device?.queue.onSubmittedWorkDone();
    await new Promise((resolve) => setTimeout(resolve, this.spec.build === "jsep" ? 200 : 0));
    return { events: [...events, ...kernels] };
  }

  /** The profiler's events, from a second session. It prints them. */
  async traced(inputs, calls, more) {
    const layout = this.options(this.mode).executionProviders;
    const options = this.options("standard", { ...more, executionProviders: layout, enableProfiling: true });
    const session = await this.ort.InferenceSession.create(this.model, options);
    for (let call = 0; call < calls; call++) await session.run(inputs.onHost);
    log.take();
    session.endProfiling();
    const lines = log.take();
    await session.release();
    return { events: JSON.parse(lines.slice(lines.indexOf("["), lines.lastIndexOf("]") + 1).join("")) };
  }
}
