import { useState } from "preact/hooks";
import uPlot from "uplot";
import { address, usePolled } from "./api.js";
import { options, usePlot } from "./curves.js";
import { count, hours, money } from "./format.js";
import { useAddressState } from "./navigation.js";
import { Card, Empty, Paging, Pending, Problem, Table, html } from "./parts.js";

const PAGE = 50;
const GROUPS = { team: "Team", owner: "Owner", dag: "DAG", cluster: "Cluster" };
const titleOf = (by) => GROUPS[by] ?? `Tag ${by.replace("tag:", "")}`;
const nameOf = (by, group) => group ?? `No ${by === "dag" ? "DAG" : titleOf(by).replace(/^./, (first) => first.toLowerCase())}`;

function periods() {
  const now = new Date();
  const day = (months, date) => new Date(Date.UTC(now.getUTCFullYear(), now.getUTCMonth() + months, date)).toISOString().slice(0, 10);
  return {
    "Last 30 days": { since: day(0, now.getUTCDate() - 29), until: "" },
    "This month": { since: day(0, 1), until: "" },
    "Last month": { since: day(-1, 1), until: day(0, 1) },
    "All time": { since: "1970-01-01", until: "" },
  };
}

export function UsagePage() {
  const [{ by, since, until }, change] = useAddressState({ by: "team", ...periods()["Last 30 days"] });
  const path = address("usage", { by, since, until });
  const { data, error, path: answered } = usePolled(path, () => 60);
  const groupings = new Set([...Object.keys(GROUPS), ...(data?.tags ?? []).map((key) => `tag:${key}`), by]);
  const preset = ([label, period]) =>
    html`<button key=${label} aria-pressed=${period.since === since && period.until === until} onClick=${() => change(period)}>${label}</button>`;
  return html`
    <h1 class="hidden">Usage</h1>
    <div class="toolbar">
      <label>By <select value=${by} onChange=${(event) => change({ by: event.target.value })}>
        ${[...groupings].map((each) => html`<option key=${each} value=${each}>${titleOf(each)}</option>`)}
      </select></label>
      <div class="choices" role="group" aria-label="Period">${Object.entries(periods()).map(preset)}</div>
      <label>From <input type="date" value=${since} onChange=${(event) => change({ since: event.target.value })} /></label>
      <label>Before <input type="date" value=${until} onChange=${(event) => change({ until: event.target.value })} /></label>
      <a class="button away" download href=${address("api/usage.csv", { by, since, until })}>Download CSV</a>
    </div>
    ${data && (answered === path || !error) ? html`<${Problem} error=${error} stale /><${Report} key=${answered} report=${data} />` : html`<${Pending} error=${error} />`}
  `;
}

function Report({ report: { by, rows, chart, warnings, sees_all: seesAll } }) {
  const [offset, setOffset] = useState(0);
  const scope = !seesAll && "These are the jobs of the DAGs that you may read.";
  const notices = warnings.map((text) => html`<p class="notice state-UNKNOWN" role="alert">${text}</p>`);
  if (!rows.length) return html`${notices}<${Empty} title="No GPU time in this period">${scope}<//>`;
  const sum = (key) => (rows.some((row) => row[key] != null) ? rows.reduce((total, row) => total + row[key], 0) : null);
  const figures = [["GPU-hours", "gpu_hours", hours], ["Idle GPU-hours", "idle_gpu_hours", hours], ["Cost", "cost", money]];
  if (sum("cost") != null && sum("unpriced_gpu_hours")) figures.push(["GPU-hours without a price", "unpriced_gpu_hours", hours]);
  const filter = (group) => (by.startsWith("tag:") ? { tag: `${by.slice(4)}=${group}` } : { [by === "dag" ? "dag_id" : by]: group });
  const row = (each, at) => html`<tr>
    <th scope="row" class="breaks"><i class="dot colour-${Math.min(offset + at, chart.groups.length)}"></i> ${each[by] == null ? html`<span class="muted">${nameOf(by, null)}</span>` : html`<a href=${address("./", filter(each[by]))}>${each[by]}</a>`}</th>
    ${figures.map(([, key, format]) => html`<td class="number">${format(each[key])}</td>`)}
    <td class="half"><progress class="share" max=${rows[0].gpu_hours} value=${each.gpu_hours} aria-label="Of the largest"></progress></td>
  </tr>`;
  const shown = rows.slice(offset, offset + PAGE);
  const names = [...chart.groups.map((group) => nameOf(by, group)), count(rows.length - chart.groups.length, "other")];
  return html`
    ${notices}
    <dl class="figures card">${figures.map(([name, key, format]) => html`<div><dt>${name}</dt><dd>${format(sum(key))}</dd></div>`)}</dl>
    <${Card} title="GPU-hours by ${chart.step}" tools=${html`<span class="muted small">${scope} Days are UTC's.</span>`}><${Bars} chart=${chart} names=${names} /><//>
    <div class="card"><${Table} label="Usage" columns=${[titleOf(by), ...figures.map(([name]) => `#${name}`), "Share"]}>${shown.map(row)}<//></div>
    ${rows.length > PAGE && html`<${Paging} offset=${offset} shown=${shown.length} size=${PAGE} total=${rows.length} noun="row" turn=${(to) => setOffset(Number(to))} />`}
  `;
}

function Bars({ chart: { x, series }, names }) {
  const [pointed, setPointed] = useState(null);
  // Each bar reaches to the top of its part of the stack, and the tallest is drawn first.
  const tops = series.map((_, last) => x.map((_, at) => series.slice(0, last + 1).reduce((sum, values) => sum + values[at], 0)));
  function makeOptions(width) {
    const plain = options(series, width, setPointed);
    const bars = plain.series.slice(1).map(({ stroke }) => ({ fill: stroke, width: 0, paths: uPlot.paths.bars({ size: [0.8, 80] }), points: { show: false } }));
    const [across, up] = plain.axes;
    return {
      ...plain,
      height: 240,
      cursor: { y: false, points: { show: false }, drag: { x: false } },
      scales: { x: { time: false, range: () => [-0.5, x.length - 0.5] }, y: { range: (_, __, high) => [0, 1.05 * high || 1] } },
      axes: [{ ...across, space: 90, grid: { show: false }, values: (_, ticks) => ticks.map((at) => x[at]) }, up],
      series: [{}, ...bars.reverse()],
    };
  }
  const [holder, plot] = usePlot(makeOptions, [x.map((_, at) => at), ...tops.reverse()], JSON.stringify([x, series]));
  const at = Math.min(pointed ?? Infinity, x.length - 1);
  function step(event) {
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: x.length - 1 }[event.key];
    if (x[to] === undefined) return;
    event.preventDefault();
    plot.current.setCursor({ left: plot.current.valToPos(to, "x"), top: 0 });
  }
  return html`<div class="charts"><figure tabindex="0" aria-label="GPU-hours" onKeyDown=${step}>
    <div ref=${holder}></div>
    <ul class="legend">
      <li class="muted">${x[at]}</li>
      ${series.map((values, index) => html`<li><i class="dot colour-${index}"></i><span class="name">${names[index]}</span> <strong>${hours(values[at])}</strong></li>`)}
    </ul>
  </figure></div>`;
}
