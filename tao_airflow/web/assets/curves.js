import { useEffect, useRef, useState } from "preact/hooks";
import uPlot from "uplot";
import { capitalised, metric, percent } from "./format.js";
import { Empty, html } from "./parts.js";

const HEIGHT = 200;
const COLOURS = 6;
const MOST_CHARTS = 12;
const WHOLE_STEPS = Array.from({ length: 10 }, (_, power) => [1, 2, 5].map((step) => step * 10 ** power)).flat();
const FINE_STEPS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, ...WHOLE_STEPS]; // For fractions of an epoch.

/** Losses share a chart, and so do scores between 0 and 1. Anything else has a scale of its own. */
function charts(series) {
  const groups = new Map([["Loss", []], ["KPIs", []]]);
  for (const [name, values] of Object.entries(series)) {
    const isScore = values.every((value) => value >= 0 && value <= 1) && values.some((value) => value > 0.01);
    const title = /loss/i.test(name) ? "Loss" : isScore ? "KPIs" : name;
    groups.set(title, [...(groups.get(title) ?? []), name]);
  }
  return [...groups].filter(([, names]) => names.length).slice(0, MOST_CHARTS);
}

export function Curves({ curves, ended }) {
  if (!curves.x.length) {
    return html`<${Empty} title=${ended ? "No curves" : "No curves yet"}>They are drawn from the KPIs in the trainer's <code>status.json</code>, from what the hooks report, from <code>TAO_METRICS_FILE</code>, or by <code>log_metrics</code>.<//>`;
  }
  return html`<div class="charts">
    ${charts(curves.series).map(([title, names]) => html`<${Chart} key=${title} title=${title} names=${names} curves=${curves} />`)}
  </div>`;
}

/** Draws into `holder`, and anew when the theme or `shape` changes. */
export function usePlot(makeOptions, data, shape) {
  const holder = useRef();
  const plot = useRef();
  const [theme, setTheme] = useState(document.documentElement.dataset.theme);
  useEffect(() => {
    const follow = () => setTheme(document.documentElement.dataset.theme);
    addEventListener("themechange", follow);
    return () => removeEventListener("themechange", follow);
  }, []);
  useEffect(() => {
    const chart = (plot.current = new uPlot(makeOptions(holder.current.clientWidth), data, holder.current));
    const sizes = new ResizeObserver(([{ contentRect }]) => chart.setSize({ width: contentRect.width, height: chart.height }));
    sizes.observe(holder.current);
    return () => {
      sizes.disconnect();
      chart.destroy();
    };
  }, [theme, shape]);
  return [holder, plot];
}

/** One metric of many jobs. The line that is `pointed` at by its name stands out. */
export function Overlay({ title, axis, lines, pointed }) {
  const [near, setNear] = useState(null);
  const [at, setAt] = useState(null);
  const data = uPlot.join(lines.map(({ points }) => [points.map(([x]) => x), points.map(([, y]) => y)]));
  function makeOptions(width) {
    const plain = options(lines, width, setAt);
    lines.forEach(({ bold, points }, index) => Object.assign(plain.series[index + 1], { width: bold ? 3.5 : 1.25, points: { show: points.length < 2 } }));
    const hooks = { ...plain.hooks, setSeries: [(_, index) => setNear(index)] };
    return { ...plain, height: 260, hooks, focus: { alpha: 0.2 }, cursor: { y: false, focus: { prox: 20 }, points: { show: false } } };
  }
  const [holder, plot] = usePlot(makeOptions, data, JSON.stringify(lines));
  useEffect(() => plot.current.setSeries(lines.findIndex(({ name }) => name === pointed) + 1 || null, { focus: true }), [pointed]);
  const read = lines[near - 1] && `${lines[near - 1].name}${data[near][at] == null ? "" : `: ${metric(data[near][at])}`}`;
  return html`<div class="charts"><figure aria-label=${title}>
    <figcaption><h3>${title}</h3><span class="muted small">${read} ${capitalised(axis)} ${data[0][at]}</span></figcaption>
    <div ref=${holder}></div>
  </figure></div>`;
}

/** Charts with the same axis share their cursor. `shares` are from 0 to 1, and `label` stands in for a name. */
export function Chart({ title, names, curves, shares, label }) {
  const [pointed, setPointed] = useState(null);
  const data = [curves.x, ...names.map((name) => curves.series[name])];
  function makeOptions(width) {
    const plain = options(names, width, setPointed);
    plain.cursor.sync = { key: curves.axis };
    if (shares) {
      plain.scales.y = { range: [0, 1.05] };
      plain.axes[1].values = (_, ticks) => ticks.map(percent);
    }
    return plain;
  }
  const [holder, plot] = usePlot(makeOptions, data, [curves.axis, ...names].join("\n"));
  useEffect(() => {
    const { data: [x], scales } = plot.current;
    const zoomed = scales.x.min != null && (scales.x.min > x[0] || scales.x.max < x.at(-1));
    plot.current.setData(data, !zoomed);
    if (zoomed) plot.current.redraw();
  }, [curves]);

  const at = Math.min(pointed ?? Infinity, curves.x.length - 1);
  function step(event) {
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: curves.x.length - 1 }[event.key];
    if (curves.x[to] === undefined) return;
    event.preventDefault();
    plot.current.setCursor({ left: Math.max(plot.current.valToPos(curves.x[to], "x"), 0), top: 0 });
    setPointed(to);
  }
  return html`<figure tabindex="0" aria-label=${title} onKeyDown=${step}>
    <figcaption>
      <h3>${title}</h3>
      <span class="muted small">${capitalised(curves.axis)} ${curves.x[at]}</span>
    </figcaption>
    <div ref=${holder}></div>
    <ul class="legend">
      ${names.map((name, index) => html`<li><i class="dot colour-${index % COLOURS}"></i>${label ?? name} <strong>${(shares ? percent : metric)(curves.series[name][at])}</strong></li>`)}
    </ul>
  </figure>`;
}

export function options(names, width, point) {
  const style = getComputedStyle(document.documentElement);
  const colour = (name) => style.getPropertyValue(`--${name}`);
  const axis = { stroke: colour("muted"), grid: { stroke: colour("line"), width: 1 }, ticks: { show: false }, font: `11px ${style.fontFamily}` };
  const line = (_, index) => ({ stroke: colour(`colour-${index % COLOURS}`), width: 2, spanGaps: true, points: { size: 5, space: 24 } });
  return {
    width,
    height: HEIGHT,
    legend: { show: false },
    cursor: { y: false },
    // Around a lone 0, uPlot's own range goes up to 100.
    scales: {
      x: { time: false, range: ({ data: [x] }, low, high) => (x[0] === x.at(-1) ? [Math.max(x[0] - 1, 0), x[0] + 1] : [low, high]) },
      y: { range: (_, low, high) => (low || high ? uPlot.rangeNum(low, high, 0.1, true) : [0, 1]) },
    },
    axes: [{ ...axis, size: 28, incrs: ({ data: [x] }) => (x.every(Number.isInteger) ? WHOLE_STEPS : FINE_STEPS) }, { ...axis, size: 52, values: (_, ticks) => ticks.map(metric) }],
    series: [{}, ...names.map(line)],
    hooks: { setCursor: [(chart) => point(chart.cursor.idx)] },
  };
}
