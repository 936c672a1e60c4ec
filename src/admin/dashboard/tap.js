// A live sample of the messages at one place.

import { parse, request } from "./api.js";
import { el, empty, fill, payload } from "./dom.js";

const [RATE, KEPT] = [10, 100];

export function tapPanel(root, pipeline, names, chosen) {
  const paths = [pipeline, ...new Set(names.map((name) => `${pipeline}/${name}`))];
  const target = el("select", { "aria-label": "Where" }, paths.map((path) => el("option", { value: path, selected: path === chosen }, path)));
  const when = el("input.code", { placeholder: "Only if, in Rhai: body.total > 100", "aria-label": "Condition" });
  const [toggle, note, list] = [el("button.primary", {}, "Start"), el("p.bad"), el("div.rows", {}, empty("Nothing is copied until you start."))];
  let running = null;

  function show({ warning, at, outcome, reason, ...message }) {
    if (warning) return fill(note, warning);
    list.querySelector(".empty")?.remove();
    const cells = [new Date().toLocaleTimeString("en-GB"), at.slice(pipeline.length + 1), el(`span.pill.${outcome}`, {}, outcome), reason ?? ""];
    list.prepend(el("details", {},
      el("summary", {}, cells.map((cell) => el("span", {}, cell)), el("code", {}, payload(message.body).slice(0, 200))),
      el("div.inspect", {}, el("pre", {}, payload(message, 2)))));
    list.children[KEPT]?.remove();
  }

  async function listen(signal) {
    const response = await request("tap", { body: { target: target.value, when: when.value.trim() || null, rate: RATE }, signal });
    fill(list, empty("Listening…"));
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", read; !(read = await reader.read()).done; ) {
      const lines = (rest + read.value).split("\n");
      rest = lines.pop();
      lines.filter(Boolean).forEach((line) => show(parse(line)));
    }
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (running) return running.abort();
    running = new AbortController();
    fill(toggle, "Stop");
    fill(note);
    await listen(running.signal).catch((error) => error.name !== "AbortError" && fill(note, error.message));
    running = null;
    fill(toggle, "Start");
  }

  fill(root, el("form.toolbar", { onsubmit }, target, when, toggle), note, list);
  return { close: () => running?.abort() };
}
