// The worker's frames: a marker, two lengths, JSON, and the arrays' bytes. An array is {dtype, shape, bytes}.

const MARKER = Uint8Array.from("\xffEdgeProof1\0", (letter) => letter.charCodeAt(0));
const START = MARKER.length + 12;

export function decode(buffer) {
  const textSize = new DataView(buffer).getUint32(MARKER.length, true);
  const text = new TextDecoder().decode(new Uint8Array(buffer, START, textSize));
  return JSON.parse(text, (key, value) => {
    if (value?.$array === undefined) return value;
    const start = START + textSize + value.$array;
    const size = value.shape.reduce((a, b) => a * b, Number(value.dtype.slice(2)));
    // A copy, which is aligned.
    return { dtype: value.dtype, shape: value.shape, bytes: new Uint8Array(buffer.slice(start, start + size)) };
  });
}

export function encode(message) {
  const blobs = [];
  let size = 0;
  const text = new TextEncoder().encode(
    JSON.stringify(message, (key, value) => {
      if (!ArrayBuffer.isView(value?.bytes)) return value;
      blobs.push(value.bytes);
      size += value.bytes.byteLength;
      return { $array: size - value.bytes.byteLength, dtype: value.dtype, shape: value.shape };
    }),
  );
  const lengths = new DataView(new ArrayBuffer(12));
  lengths.setUint32(0, text.length, true);
  lengths.setBigUint64(4, BigInt(size), true);
  const parts = [MARKER, new Uint8Array(lengths.buffer), text, ...blobs];
  const whole = new Uint8Array(START + text.length + size);
  parts.reduce((place, part) => (whole.set(part, place), place + part.length), 0);
  return whole;
}

export const download = async (name) => new Uint8Array(await (await fetch(name)).arrayBuffer());
export const bytesOf = (view) => new Uint8Array(view.buffer, view.byteOffset, view.byteLength);

export class Unavailable extends Error {
  kind = "unavailable";
}

export class Unsupported extends Error {
  kind = "unsupported";
}
