// Polls the status, and keeps the page in step with it and with the address: #PIPELINE/TAB/TARGET.

import { act, get } from "./api.js";
import { showCharts } from "./charts.js";
import { byId, el, exact, fill, moment, perSecond, pill, refill, relative, short, size, sum } from "./dom.js";
import { Graph, nodesOf } from "./graph.js";
import { jobsPanel } from "./jobs.js";
import { storedPanel } from "./stored.js";
import { tapPanel } from "./tap.js";

const POLL = 1000;
/** Rates are taken over this many polls. */
const WINDOW = 4;
const TROUBLE = ["failed", "down", "blocked", "degraded", "failing", "paused", "pushed_back"];

const recent = [];
const graph = new Graph(byId("graph"), (id) => {
  selected = selected === id ? null : id;
  render();
});
let [selected, panel, view] = [null, {}, null];

const link = (...parts) => `#${parts.map(encodeURIComponent).join("/")}`;

function route(status) {
  const [name, tab, target] = location.hash.slice(1).split("/").map(decodeURIComponent);
  return { pipeline: status.pipelines.find((each) => each.name === name) ?? status.pipelines[0], tab: tab || "held", target };
}

function ratesOf(pipeline) {
  const [first, last] = [recent[0], recent.at(-1)];
  const earlier = first.status.pipelines.find((each) => each.name === pipeline.name) ?? pipeline;
  const before = new Map(nodesOf(earlier).map((node) => [node.id, node.part.passed]));
  const rate = ({ id, part }) => Math.max(0, part.passed - (before.get(id) ?? part.passed)) / ((last.time - first.time) / 1000 || 1);
  return new Map(nodesOf(pipeline).map((node) => [node.id, rate(node)]));
}

async function setPaused(target, paused) {
  await act(paused ? "pause" : "resume", { target }, () => `${paused ? "Paused" : "Resumed"} ${target}`);
  await poll();
}

function showSidebar(status, current) {
  const entries = status.pipelines.map((pipeline) => {
    const [nodes, rates] = [nodesOf(pipeline), ratesOf(pipeline)];
    const state = TROUBLE.find((state) => nodes.some((node) => node.part.state === state)) ?? "running";
    return [pipeline.name, state, perSecond(sum(nodes.filter((node) => node.role === "source").map((node) => rates.get(node.id))))];
  });
  const list = byId("pipelines");
  refill(list, entries.map(([name]) => name), () => entries.map(([name]) => el("a", { href: link(name) }, el("i"), el("span", {}, name), el("small"))));
  entries.forEach(([name, state, rate], index) => {
    const entry = list.children[index];
    entry.ariaCurrent = name === current.name ? "page" : null;
    Object.assign(entry.firstChild, { className: `dot ${state}`, title: state.replace("_", " ") });
    entry.lastChild.textContent = rate;
  });
  const { store, reloads } = status;
  const facts = [
    ["Store", `${size(store.bytes)} of ${size(store.limit)}`],
    store.nodes && ["Nodes", store.nodes],
    ["Last reload", reloads.last ? `${relative(reloads.last)}${reloads.error ? ", failed" : ""}` : "none"],
    ["Started", relative(status.started)],
    ["Version", status.version],
  ];
  fill(byId("process"), facts.filter(Boolean).map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value))));
}

function showAlerts(alerts) {
  refill(byId("alerts"), alerts, () => alerts.map(([title, detail]) => el("div.alert", {}, el("b", {}, title), el("code", {}, detail))));
}

function alertsOf({ reloads, store, stranded }) {
  return [
    reloads.error && ["The last reload failed, and the old version goes on", reloads.error],
    store.full && ["The store takes no more, so sources are pushed back", store.error ?? "It is at --store-limit."],
    ...stranded.map(({ name, messages }) => [`${exact(messages)} stranded at ${name}`, "They resume when the name returns; `held move` sends them on."]),
  ].filter(Boolean);
}

function showPart(pipeline, node) {
  const root = byId("part");
  root.hidden = !node;
  if (!node) return;
  const [{ part }, path] = [node, `${pipeline.name}/${node.part.name}`];
  const isPaused = part.state === "paused";
  refill(root, [path, isPaused], () => [
    el("div.toolbar", {}, el("h2.grow", {}, path), el("a.button", { href: link(pipeline.name, "tap", path) }, "Tap"),
      el("button", { onclick: () => setPaused(path, !isPaused) }, isPaused ? "Resume" : "Pause")),
    el("div"),
  ]);
  const counts = { passed: part.passed, retried: part.retried, dead: part.dead, held: part.held, "in flight": part.in_flight, lag: part.lag };
  const reasons = Object.entries(part.discarded).map(([reason, count]) => [`discarded: ${reason}`, count]);
  const troubles = [part.state !== "running" && { ...part, name: "" }, ...(part.destinations ?? [])].filter(Boolean);
  refill(root.lastChild, part, () => [
    el("dl", {}, [...Object.entries(counts), ...reasons].map(([name, count]) => count != null && el("div", {}, el("dt", {}, name), el("dd", {}, exact(count))))),
    troubles.map(({ name, state, since, error }) => el("p.toolbar", {}, pill(state), el("b", {}, name), moment(since), el("code", {}, error))),
  ]);
}

function showTabs({ pipeline, tab, target }, nodes) {
  const held = sum(nodes.map((node) => node.part.held));
  const tabs = [["held", "Held", held], ["dead", "Dead letters", pipeline.dead_letters], ["jobs", "Jobs"], ["tap", "Tap"]];
  const bar = byId("tabs");
  refill(bar, [pipeline.name, tab], () => tabs.map(([id, label]) => el("a", { href: link(pipeline.name, id), "aria-current": id === tab && "page" }, label, el(`span.pill.${id}`))));
  tabs.forEach(([, , count], index) => fill(bar.children[index].lastChild, count > 0 && short(count)));

  const wanted = link(pipeline.name, tab, target);
  if (view === wanted) return;
  view = wanted;
  panel.close?.();
  const root = el("div");
  fill(byId("panel"), root);
  if (tab === "jobs") panel = jobsPanel(root, pipeline.name);
  else if (tab === "tap") panel = tapPanel(root, pipeline.name, nodes.map((node) => node.part.name), target);
  else panel = storedPanel(root, pipeline.name, tab === "dead" ? "dead" : "held");
}

function render() {
  const { status } = recent.at(-1);
  const place = route(status);
  const [{ pipeline }, nodes] = [place, nodesOf(place.pipeline)];
  document.title = `${pipeline.name} · humpyard`;
  [byId("pipeline").hidden, byId("login").hidden] = [false, true];
  showSidebar(status, pipeline);
  showAlerts(alertsOf(status));
  refill(byId("name"), [pipeline.name, pipeline.paused], () => [pipeline.name, pipeline.paused && pill("paused")]);
  refill(byId("file"), pipeline.file, () => pipeline.file);
  Object.assign(byId("pause"), { textContent: pipeline.paused ? "Resume" : "Pause", onclick: () => setPaused(pipeline.name, !pipeline.paused) });
  graph.show(pipeline, ratesOf(pipeline), selected);
  showPart(pipeline, nodes.find((node) => node.id === selected));
  showTabs(place, nodes);
  return pipeline;
}

async function poll() {
  try {
    recent.push({ status: await get("status"), time: performance.now() });
    recent.splice(0, recent.length - WINDOW);
    const [history] = await Promise.all([get("history", { pipeline: render().name }), panel.refresh?.()]);
    showCharts(byId("charts"), history);
  } catch (error) {
    byId("login").hidden = error.status !== 401;
    if (error.status === 401) byId("pipeline").hidden = true;
    const isWrong = sessionStorage.getItem("token") ? [["That token is wrong", ""]] : [];
    showAlerts(error.status === 401 ? isWrong : [["humpyard does not answer; trying again", error.message]]);
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", event.target.token.value);
  poll();
});
addEventListener("hashchange", poll);

for (;;) {
  if (!document.hidden) await poll();
  await new Promise((resume) => setTimeout(resume, POLL));
}
