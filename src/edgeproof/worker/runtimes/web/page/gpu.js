// Watches WebGPU below the runtimes: which adapter they take, what they dispatch, and the errors that they swallow.

import { Unavailable } from "./wire.js";

let adapter = null, problem = null, onLost;
export let device = null;
export let usesHalves = false;
export const lost = new Promise((resolve, reject) => (onLost = reject));
lost.catch(() => {});

/** Gives the function that undoes it. `around` gets the original as a function of the arguments. */
function wrap(owner, name, around) {
  const original = owner[name];
  owner[name] = function (...values) {
    return around.call(this, (...changed) => original.apply(this, changed), ...values);
  };
  return () => (owner[name] = original);
}

if (navigator.gpu) {
  wrap(GPUAdapter.prototype, "requestDevice", async function (request, wanted = {}) {
    const timestamps = this.features.has("timestamp-query") ? ["timestamp-query"] : [];
    device = await request({ ...wanted, requiredFeatures: [...new Set([...(wanted.requiredFeatures ?? []), ...timestamps])] });
    adapter = this;
    // A shader that does not compile leaves zeros in the output, and throws nothing.
    device.addEventListener("uncapturederror", ({ error }) => (problem ??= `WebGPU reported an error: ${error.message}`));
    const made = device;
    device.lost.then(({ message, reason }) => {
      if (device !== made) return;
      problem ??= `The GPU device was lost: ${message || reason}`;
      onLost(new Error(problem));
    });
    return device;
  });
  wrap(GPUDevice.prototype, "createShaderModule", function (create, wanted) {
    usesHalves ||= /\bf16\b/.test(wanted.code.replace(/enable\s[^;]*;|\/\/.*/g, ""));
    if (usesHalves && !this.features.has("shader-f16")) {
      problem ??= "The model needs fp16 on the GPU, and this adapter lacks shader-f16, so its outputs would be zeros.";
    }
    return create(wanted);
  });
}

export async function requireAdapter() {
  if (!navigator.gpu) throw new Unavailable("This browser has no WebGPU. Use a recent Chrome or Edge, or web:wasm.");
  if (!(await navigator.gpu.requestAdapter())) {
    const fix = "In Chrome, chrome://gpu says why, and chrome://flags/#enable-unsafe-webgpu may give it one.";
    throw new Unavailable(`WebGPU has no adapter in this browser. ${fix}`);
  }
}

export const trouble = () => problem;

export async function requireHealth() {
  // Errors come in order, so this waits for those of all earlier work.
  device?.pushErrorScope("validation");
  await device?.popErrorScope();
  if (problem) throw new Error(problem);
}

export function describe() {
  if (!adapter) throw new Unavailable("The runtime opened no GPU device, so it would have run on WebAssembly.");
  const { vendor, architecture, description, type, backend, isFallbackAdapter } = adapter.info;
  const fallback = Boolean(isFallbackAdapter ?? adapter.isFallbackAdapter);
  const features = [...adapter.features];
  return { vendor, architecture, description, type: type ?? "", backend: backend ?? "", fallback, features };
}

/** What `work` gives, what it dispatches, and how many bind groups it makes. Never used while timing. */
export async function count(work) {
  const counts = { dispatches: 0, bindGroups: 0 };
  const tally = (key) => (call, ...values) => (counts[key]++, call(...values));
  const undo = [
    wrap(GPUComputePassEncoder.prototype, "dispatchWorkgroups", tally("dispatches")),
    wrap(GPUComputePassEncoder.prototype, "dispatchWorkgroupsIndirect", tally("dispatches")),
    wrap(GPUDevice.prototype, "createBindGroup", tally("bindGroups")),
  ];
  try {
    return { results: await work(), ...counts };
  } finally {
    undo.forEach((each) => each());
  }
}

/** Copies buffers to the host through staging buffers of its own, because a tensor's getData() remembers its answer. */
export class Reader {
  staging = [];

  async read(sources) {
    const encoder = device.createCommandEncoder();
    const copies = sources.map(({ buffer, size }, k) => {
      const padded = Math.ceil(size / 4) * 4;
      if (this.staging[k]?.size !== padded) {
        this.staging[k]?.destroy();
        this.staging[k] = device.createBuffer({ size: padded, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
      }
      encoder.copyBufferToBuffer(buffer, 0, this.staging[k], 0, padded);
      return this.staging[k];
    });
    device.queue.submit([encoder.finish()]);
    await Promise.all(copies.map((copy) => copy.mapAsync(GPUMapMode.READ)));
    return copies.map((copy, k) => {
      const bytes = new Uint8Array(copy.getMappedRange().slice(0, sources[k].size));
      copy.unmap();
      return bytes;
    });
  }
}

const MOST_STAMPS = 4096;

/** [name, microseconds] for each dispatch of `work`, which gets a compute pass of its own with timestamps. */
export async function timeDispatches(work) {
  if (!device.features.has("timestamp-query")) throw new Error("This adapter has no timestamps.");
  const querySet = device.createQuerySet({ type: "timestamp", count: MOST_STAMPS });
  const names = [];
  const undo = wrap(GPUCommandEncoder.prototype, "beginComputePass", (begin) => {
    const groups = new Map();
    let pipeline;
    return {
      setPipeline: (chosen) => (pipeline = chosen),
      setBindGroup: (index, ...rest) => groups.set(index, rest),
      dispatchWorkgroups(...sizes) {
        const first = 2 * names.length;
        const pass = begin({ timestampWrites: { querySet, beginningOfPassWriteIndex: first, endOfPassWriteIndex: first + 1 } });
        names.push(`${pipeline.label || "dispatch"} ${sizes.join("x")}`);
        pass.setPipeline(pipeline);
        groups.forEach((rest, index) => pass.setBindGroup(index, ...rest));
        pass.dispatchWorkgroups(...sizes);
        pass.end();
      },
      end() {},
    };
  });
  try {
    await work();
  } finally {
    undo();
  }
  const size = 16 * names.length;
  const buffer = device.createBuffer({ size, usage: GPUBufferUsage.QUERY_RESOLVE | GPUBufferUsage.COPY_SRC });
  const encoder = device.createCommandEncoder();
  encoder.resolveQuerySet(querySet, 0, 2 * names.length, buffer, 0);
  device.queue.submit([encoder.finish()]);
  const stamps = new BigUint64Array((await new Reader().read([{ buffer, size }]))[0].buffer);
  return names.map((name, k) => [name, Number(stamps[2 * k + 1] - stamps[2 * k]) / 1000]);
}
