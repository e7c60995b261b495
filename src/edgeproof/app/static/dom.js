export const byId = (id) => document.getElementById(id);

/** Children that are strings stay text. */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

export const fill = (id, ...children) => byId(id).replaceChildren(...children.filter(Boolean));

export const button = (text, onclick, more = {}) => make("button", { type: "button", onclick, ...more }, text);

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const titled = (name, ...facts) => [
  make("span", { className: "name" }, name),
  make("small", {}, facts.filter(Boolean).join(" · ")),
];

export function size(bytes) {
  if (bytes === null) return "";
  const power = Math.min(3, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB"][power]}`;
}

export async function ask(path, method = "GET", body = undefined) {
  const sent = body === undefined || body instanceof Blob ? body : JSON.stringify(body);
  const response = await fetch(path, { method, body: sent }).catch(() => {
    throw new Error("The app does not answer. Is `edgeproof serve` still running? If it was restarted, open its new link.");
  });
  const text = await response.text();
  const isJson = response.headers.get("Content-Type") === "application/json";
  if (!response.ok) throw new Error(isJson ? JSON.parse(text).problem : text);
  return JSON.parse(text);
}
