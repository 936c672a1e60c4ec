// Builds elements. Text only ever becomes text nodes, so markup in a payload stays text.

const SVG_TAGS = new Set(["svg", "path", "line"]);

export const byId = (id) => document.getElementById(id);

/** `tag` may have classes: "button.primary". An attribute named `on...` is a listener. */
export function el(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = SVG_TAGS.has(name) ? document.createElementNS("http://www.w3.org/2000/svg", name) : document.createElement(name);
  node.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (key === "style") Object.assign(node.style, value);
    else if (value !== false && value != null) node.setAttribute(key, value);
  }
  return fill(node, ...children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(2).filter((child) => child !== false && child != null));
  return node;
}

/** Builds the content anew only when `data` has changed, which keeps focus and selections. */
export function refill(node, data, build) {
  const shown = JSON.stringify(data);
  if (node.shown !== shown) fill(node, build());
  node.shown = shown;
}

export const exact = new Intl.NumberFormat("en").format;
export const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
export const perSecond = (rate) => `${short(rate < 10 ? Math.round(rate * 10) / 10 : Math.round(rate))}/s`;
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function relative(time) {
  const seconds = (Date.parse(time) - Date.now()) / 1000;
  const [unit, length] = [["d", 86400], ["h", 3600], ["m", 60]].find(([, length]) => Math.abs(seconds) >= 2 * length) ?? ["s", 1];
  const amount = `${Math.round(Math.abs(seconds) / length)}${unit}`;
  return seconds > 0.5 ? `in ${amount}` : `${amount} ago`;
}

export const moment = (time) => (time ? el("time", { datetime: time, title: time }, relative(time)) : "");
export const pill = (state) => el(`span.pill.${state}`, {}, state.replace("_", " "));
export const empty = (text) => el("p.empty", {}, text);

/** A payload as text, with large numbers in all their digits. */
export const payload = (body, indent) => (typeof body === "string" ? body : JSON.stringify(body, null, indent));

export function toast(text, isError = false) {
  const note = el(isError ? "p.bad" : "p", {}, text);
  fill(byId("toast"), note);
  setTimeout(() => note.remove(), 5000);
}
