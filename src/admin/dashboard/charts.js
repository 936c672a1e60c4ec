// The last minutes of one pipeline.

import { el, exact, fill, perSecond, short } from "./dom.js";

const [WIDTH, HEIGHT] = [300, 100];
const CHARTS = [
  { title: "Throughput", series: ["read", "delivered"], isRate: true },
  { title: "Held", series: ["held"], isRate: false },
  { title: "Not delivered", series: ["discarded", "dead"], isRate: true },
];

export function showCharts(root, samples) {
  fill(root, CHARTS.map((chart) => draw(chart, samples)));
}

function draw({ title, series, isRate }, samples) {
  const end = samples.at(-1)?.time ?? 0;
  const minutes = [1, 2, 5, 10].find((minutes) => end - (samples[0]?.time ?? 0) <= minutes * 60000) ?? 10;
  const value = (name, now, before) => (isRate ? Math.max(0, now[name] - before[name]) / ((now.time - before.time) / 1000) : now[name]);
  const points = series.map((name) => samples.slice(1).map((now, index) => [now.time, value(name, now, samples[index])]));
  const top = roundUp(Math.max(1, ...points.flat().map(([, value]) => value)));
  const x = (time) => (WIDTH * (1 - (end - time) / (minutes * 60000))).toFixed(1);
  const y = (value) => (HEIGHT * (1 - value / top)).toFixed(1);
  const shapes = points.map((line, index) => {
    const d = `M${line.map(([time, value]) => `${x(time)},${y(value)}`).join("L")}`;
    return line.length > 0 && [el(`path.area.${series[index]}`, { d: `${d}V${HEIGHT}H${x(line[0][0])}Z` }), el(`path.line.${series[index]}`, { d })];
  });
  const latest = (line) => (isRate ? perSecond : exact)(line.at(-1)?.[1] ?? 0);
  const grid = [0, HEIGHT / 2, HEIGHT].map((level) => el("line", { x1: 0, x2: WIDTH, y1: level, y2: level }));
  return el("figure.card", {},
    el("figcaption", {}, el("h2", {}, title),
      series.map((name, index) => el(`span.legend.${name}`, {}, isRate && `${name} `, el("b", {}, latest(points[index]))))),
    el("div.plot", {}, el("span.top", {}, short(top)),
      el("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": title }, grid, shapes)),
    el("div.axis", {}, el("span", {}, `${minutes} min ago`), el("span", {}, "now")));
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.5, 2, 3, 5, 8, 10].find((step) => step * unit >= value);
}
