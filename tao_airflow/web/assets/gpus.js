import { useState } from "preact/hooks";
import { Chart } from "./curves.js";
import { NONE, hours, percent } from "./format.js";
import { Card, JobLink, Table, html } from "./parts.js";

const TITLES = {
  utilization: "Utilisation", memory: "Memory", power: "Power, of the limit", temperature: "Temperature, °C",
  clock: "Clock, of the highest", cpu_cores: "CPU cores of a pod", host_memory_gib: "Memory of a pod, GiB",
};

const SHARES = ["utilization", "memory", "power", "clock"];

export function Gpus({ job: { gpus, gpu_charts: byMinute, gpu_charts_along_curves: alongCurves, gpu_devices: devices } }) {
  const [axis, setAxis] = useState();
  if (!devices.length) return null;
  const charts = alongCurves && axis !== byMinute.axis ? alongCurves : byMinute;
  const products = [...new Set(devices.map((each) => each.product?.replaceAll("-", " ")).filter(Boolean))].join(", ");
  const choice = alongCurves && html`<select aria-label="Axis of the GPUs' charts" value=${charts.axis} onChange=${(event) => setAxis(event.target.value)}>
    ${[alongCurves, byMinute].map((each) => html`<option value=${each.axis}>By ${each.axis}</option>`)}
  </select>`;
  const findings = gpus?.findings ?? [];
  const totals = gpus && html`<span><strong>${percent(gpus.utilization)} used</strong><span class="muted"> · ${percent(gpus.memory)} of memory at most · ${hours(gpus.idle_gpu_hours)} GPU-hours idle</span></span>`;
  return html`<${Card} title="GPUs" tools=${html`<div class="toolbar"><span>${products}</span>${totals}${choice}</div>`}>
    ${findings.map(({ kind, message, suggestion }) => html`<div class="notice state-UNKNOWN"><p><strong>${kind}: </strong>${message}</p><p><strong>Fix: </strong>${suggestion}</p></div>`)}
    <${GpuMap} devices=${devices} findings=${findings} />
    <div class="charts">${Object.keys(charts.series).map((name) => html`<${Chart} key=${name} title=${TITLES[name]} names=${[name]} label="mean" shares=${SHARES.includes(name)} curves=${charts} />`)}</div>
  <//>`;
}

/** A row for each rank. The GPU that a finding names is outlined. */
function GpuMap({ devices, findings }) {
  const distinct = (key) => [...new Set(devices.map((each) => each[key]))].sort((a, b) => a - b);
  function cell(rank, gpu) {
    const device = devices.find((each) => each.rank === rank && each.gpu === gpu);
    if (!device) return html`<td>${NONE}</td>`;
    const isGone = ["utilization", "memory", "temperature", "clock"].every((name) => device[name] == null);
    if (isGone) return html`<td class="named">No answer</td>`;
    const { utilization, power, clock } = device.recent;
    const named = findings.find((each) => each.rank === rank && each.gpu === gpu);
    return html`<td class=${named ? "named" : ""} style=${{ "--use": percent(0.35 * (utilization ?? 0)) }}>
      <strong>${percent(utilization)}</strong> ${named?.kind}<div class="small">power ${percent(power)} · clock ${percent(clock)}${device.slowdown && ` · slowed by ${device.slowdown}`}</div>
    </td>`;
  }
  const row = (rank) => html`<tr key=${rank}><th scope="row">${rank} <span class="muted">${devices.find((each) => each.rank === rank).node}</span></th>${distinct("gpu").map((gpu) => cell(rank, gpu))}</tr>`;
  return html`<div class="gpu-map"><${Table} label="Utilisation in the last half hour" columns=${["Rank", ...distinct("gpu").map((gpu) => `GPU ${gpu}`)]}>${distinct("rank").map(row)}<//></div>`;
}

export function Waste({ use: { held, working, wasters } }) {
  if (!held && !wasters.length) return null;
  const row = (job) => html`<tr key=${job.id}>
    <th scope="row" class="breaks"><${JobLink} id=${job.id} /></th>
    <td class="number">${hours(job.idle_gpu_hours)}</td>
    <td class="number">${hours(job.gpu_hours)}</td>
    <td class="number">${percent(job.utilization)}</td>
    <td class="wide">${job.findings.join(", ")}</td>
  </tr>`;
  const totals = held > 0 && html`<span><strong>${working} working</strong><span class="muted"> of ${held} that measured jobs hold</span></span>`;
  return html`<${Card} title="Idle GPUs" tools=${totals}>
    ${wasters.length > 0 && html`<${Table} label="Jobs that wasted most" columns=${["Job", "#Idle GPU-hours", "#GPU-hours", "#GPU use", "Findings"]}>${wasters.map(row)}<//>`}
  <//>`;
}
