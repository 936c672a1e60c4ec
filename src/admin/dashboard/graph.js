// A pipeline as a graph: a column for each step, a row for each source and sink. On a narrow screen
// it runs downwards instead.

import { el, exact, fill, perSecond, pill, short, sum } from "./dom.js";

/** Each source, stage and sink, with its place and the nodes that feed it. */
export function nodesOf(pipeline) {
  const nodes = [];
  const add = (role, part, column, row, from) => {
    nodes.push({ id: `${role}:${part.name}`, role, part, column, row, from });
    return [nodes.at(-1)];
  };
  const sources = pipeline.sources.flatMap((part, row) => add("source", part, 0, row, []));
  const trunk = pipeline.stages.reduce((from, part, index) => add("stage", part, index + 1, 0, from), sources);
  const start = pipeline.stages.length + 1;
  pipeline.sinks.forEach((sink, row) => {
    const stages = sink.stages ?? [];
    const fed = sink.name === "dead_letter" ? [] : trunk;
    const branch = stages.reduce((from, part, index) => add("stage", part, start + index, row, from), fed);
    add("sink", sink, start + stages.length, row, branch);
  });
  return nodes;
}

export class Graph {
  #cards = new Map();
  #edges = [];
  #nodes = [];
  #shape = "";

  constructor(root, onSelect) {
    Object.assign(this, { root, onSelect });
    new ResizeObserver(() => this.#arrange()).observe(root);
  }

  show(pipeline, rates, selected) {
    this.#nodes = nodesOf(pipeline);
    const shape = JSON.stringify([pipeline.name, this.#nodes.map((node) => node.id)]);
    if (shape !== this.#shape) this.#build();
    this.#shape = shape;
    for (const node of this.#nodes) {
      const card = this.#cards.get(node.id);
      card.className = `node ${node.role} ${node.part.state}`;
      card.setAttribute("aria-pressed", node.id === selected);
      fill(card, content(node, rates.get(node.id) ?? 0));
    }
    for (const { path, from, to } of this.#edges) {
      path.classList.toggle("flowing", rates.get(from) > 0 && (rates.get(to) > 0 || !to.startsWith("sink")));
    }
    this.#arrange();
  }

  #build() {
    const card = (node) => el("button", { "data-node": node.id, onclick: () => this.onSelect(node.id) });
    this.#cards = new Map(this.#nodes.map((node) => [node.id, card(node)]));
    this.#edges = this.#nodes.flatMap((node) => node.from.map((from) => ({ path: el("path"), from: from.id, to: node.id })));
    this.board = el("div.board", {}, el("svg", { "aria-hidden": true }, this.#edges.map((edge) => edge.path)), [...this.#cards.values()]);
    fill(this.root, this.board);
  }

  #arrange() {
    if (!this.board) return;
    const NODE_AND_GAP = 176;
    const fit = Math.floor(this.root.clientWidth / NODE_AND_GAP);
    const down = fit < 4;
    const rows = 1 + Math.max(...this.#nodes.map((node) => node.row));
    const sinksStart = Math.min(...this.#nodes.filter((node) => node.role === "sink" || node.part.name.includes("/")).map((node) => node.column));
    const last = Math.max(...this.#nodes.map((node) => node.column));
    // A long trunk wraps like text. The sinks stay together, on a new line if need be.
    const place = ({ column, row }) => {
      if (down) return [column, row];
      const fits = (sinksStart % fit) + last - sinksStart < fit;
      const [line, slot] = column < sinksStart ? [Math.floor(column / fit), column % fit]
        : fits ? [Math.floor(sinksStart / fit), (sinksStart % fit) + column - sinksStart]
        : [Math.ceil(sinksStart / fit), column - sinksStart];
      const sourceRows = this.#nodes.filter((node) => node.role === "source").length;
      return [line ? sourceRows + line - 1 + row : row, slot];
    };
    this.board.classList.toggle("down", down);
    this.board.classList.toggle("single", down && rows === 1);
    for (const node of this.#nodes) {
      const [row, column] = place(node);
      this.#cards.get(node.id).style.gridArea = `${row + 1} / ${column + 1}`;
    }
    const lastSource = this.#cards.get(this.#nodes.findLast((node) => node.role === "source").id);
    const firstLineEnd = lastSource.offsetTop + lastSource.offsetHeight;
    for (const { path, from, to } of this.#edges) path.setAttribute("d", curve(this.#cards.get(from), this.#cards.get(to), down, firstLineEnd));
  }
}

function content({ role, part }, rate) {
  const waiting = part.held + part.waiting + (part.lag ?? 0);
  const discarded = sum(Object.values(part.discarded));
  const breakers = part.open_breakers > 1 ? `${part.open_breakers} breakers open` : "breaker open";
  const state = part.open_breakers && part.state !== "paused" ? el("span.pill.down", {}, breakers) : pill(part.state);
  const name = part.name.split("/").at(-1);
  return [
    el("span.title", { title: part.name }, name),
    el("span.kind", {}, part.to ? `${part.kind} → ${part.to}` : name.startsWith(part.kind) ? role : part.kind),
    el("span.figures", {}, el("b", {}, perSecond(rate)), el("span", { title: exact(part.passed) }, short(part.passed))),
    el("span.marks", {},
      part.state !== "running" && state,
      waiting > 0 && el("span.pill.held", {}, `${short(waiting)} ${part.held ? "held" : "waiting"}`),
      part.dead > 0 && el("span.pill.dead", {}, `${short(part.dead)} dead`),
      discarded > 0 && el("span.pill", {}, `${short(discarded)} discarded`)),
  ];
}

function curve(from, to, down, firstLineEnd) {
  const box = (card) => ({ x: card.offsetLeft, y: card.offsetTop, w: card.offsetWidth, h: card.offsetHeight });
  const [a, b] = [box(from), box(to)];
  if (down) {
    const [x1, y1, x2, middle] = [a.x + a.w / 2, a.y + a.h, b.x + b.w / 2, (a.y + a.h + b.y) / 2];
    return `M${x1},${y1} C${x1},${middle} ${x2},${middle} ${x2},${b.y}`;
  }
  const PORT = 28;
  const [x1, y1, y2] = [a.x + a.w, a.y + PORT, b.y + PORT];
  if (b.x > a.x) return `M${x1},${y1} C${(x1 + b.x) / 2},${y1} ${(x1 + b.x) / 2},${y2} ${b.x},${y2}`;
  // Back to the start of the next line, through the gap between the two.
  const gap = Math.max(a.y + a.h, firstLineEnd) + 12;
  return `M${x1},${y1} q12,0 12,12 V${gap - 10} q0,10 -10,10 H${b.x - 2} q-10,0 -10,10 V${y2 - 12} q0,12 12,12`;
}
