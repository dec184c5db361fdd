import { useEffect, useState } from "preact/hooks";
import { address, usePolled } from "./api.js";
import { capitalised, count, duration, hours, moment, shape } from "./format.js";
import { Badge, Empty, JobLink, Pending, Problem, Progress, Table, TaskLinks, html } from "./parts.js";

const PAGE = 25;
const STATES = ["RUNNING", "PENDING", "COMPLETE", "ERROR", "CANCELED", "UNKNOWN"];
const COLUMNS = ["Job", "State", "DAG / task", "Shape", "Progress", "Submitted", "#Duration", "#GPU-hours"];
const NO_FILTER = { q: "", state: "", dag_id: "", run_id: "", name: "", tag: "", offset: "" };

export function ListPage() {
  const [filter, setFilter] = useState({ ...NO_FILTER, ...Object.fromEntries(new URLSearchParams(location.search)) });
  const change = (fields) => setFilter((old) => ({ ...old, offset: "", ...fields }));
  const { data, error } = usePolled(address("jobs", { ...filter, limit: PAGE }), (list) => (list.up_to_date ? 3 : 1));
  useEffect(() => history.replaceState(null, "", address(location.pathname, filter)), [filter]);

  const dags = [...new Set([...(data?.dag_ids ?? []), filter.dag_id])].filter(Boolean);
  return html`
    <h1 class="hidden">Jobs</h1>
    <div class="toolbar">
      <input type="search" aria-label="Search jobs" placeholder="Search by job, name, tag, DAG, task, image or reason  ( / )" maxlength="200"
        value=${filter.q} onInput=${(event) => change({ q: event.target.value })} />
      <select aria-label="DAG" value=${filter.dag_id} onChange=${(event) => change({ dag_id: event.target.value, run_id: "" })}>
        <option value="">All DAGs</option>
        ${dags.map((dag) => html`<option key=${dag} value=${dag}>${dag}</option>`)}
      </select>
      <${States} counts=${data?.states ?? {}} chosen=${filter.state} choose=${(state) => change({ state })} />
      ${filter.run_id && html`<button onClick=${() => change({ run_id: "" })} title="Show all runs">Run ${filter.run_id} ×</button>`}
      ${["name", "tag"].map((key) => filter[key] && html`<button key=${key} onClick=${() => change({ [key]: "" })} title="Show all">${filter[key]} ×</button>`)}
    </div>
    ${data ? html`<${Problem} error=${error} stale /><${Jobs} list=${data} filter=${filter} change=${change} />` : html`<${Pending} error=${error} />`}
  `;
}

function States({ counts, chosen, choose }) {
  const all = Object.values(counts).reduce((sum, each) => sum + each, 0);
  const button = (state, label, amount) =>
    html`<button key=${state} aria-pressed=${state === chosen} onClick=${() => choose(state)}>
      ${state && html`<i class="dot state-${state}"></i>`}${label} <span class="tally">${amount.toLocaleString("en")}</span>
    </button>`;
  const offered = STATES.filter((state) => state !== "UNKNOWN" || counts[state] || state === chosen);
  return html`<div class="choices" role="group" aria-label="State">
    ${button("", "All", all)}${offered.map((state) => button(state, capitalised(state), counts[state] ?? 0))}
  </div>`;
}

function Jobs({ list, filter, change }) {
  if (!list.jobs.length) return html`<${Nothing} list=${list} filter=${filter} change=${change} />`;
  const offset = Number(filter.offset);
  // Not `disabled`, which would drop the keyboard's focus on the last page.
  const turn = (label, to, possible) =>
    html`<button aria-disabled=${!possible} onClick=${() => possible && change({ offset: to || "" })}>${label}</button>`;
  return html`
    <div class="card"><${Table} label="Jobs" columns=${COLUMNS}>${list.jobs.map((job) => html`<${Row} key=${job.id} job=${job} change=${change} />`)}<//></div>
    <div class="toolbar paging">
      <span class="muted" role="status">${offset + 1}–${offset + list.jobs.length} of ${count(list.total, "job")}</span>
      ${!list.up_to_date && html`<span class="muted">Reading the store…</span>`}
      ${turn("Previous", Math.max(offset - PAGE, 0), offset > 0)} ${turn("Next", offset + PAGE, offset + PAGE < list.total)}
    </div>
  `;
}

function Nothing({ list, filter, change }) {
  if (!list.up_to_date) return html`<${Empty} title="Reading the store…">Jobs appear here as they are found.<//>`;
  if (!Object.values(filter).some(Boolean)) {
    return html`<${Empty} title="No jobs yet">
      Trigger a DAG that has a <code>TaoJobOperator</code> or a <code>TaoJobTaskGroup</code>. You see the jobs of the DAGs that you may read.
    <//>`;
  }
  return html`<${Empty} title="No job matches">
    ${filter.run_id && html`A job is listed once its preflight has ended.<br />`}
    <button onClick=${() => change(NO_FILTER)}>Clear the filters</button>
  <//>`;
}

function Row({ job, change }) {
  const labels = [...(job.name ? [["name", job.name]] : []), ...Object.entries(job.tags).map(([key, value]) => ["tag", `${key}=${value}`])];
  const label = ([key, text]) => html` <button class="tag" title="Show only these" onClick=${() => change({ [key]: text })}>${text}</button>`;
  return html`<tr>
    <th scope="row"><${JobLink} id=${job.id} />${job.attempt > 1 && html` <span class="tag">attempt ${job.attempt}</span>`}${labels.map(label)}</th>
    <td><${Badge} state=${job.state} />${job.state !== "COMPLETE" && job.reason !== "Canceled" && html` <span class="muted small">${job.reason}${job.position && `, position ${job.position}`}</span>`}</td>
    <td><${TaskLinks} task=${job.task} /></td>
    <td>${shape(job)}</td>
    <td><${Progress} epoch=${job.epoch} last=${job.max_epoch} step=${job.step} state=${job.state} /></td>
    <td>${moment(job.submitted_at)}</td>
    <td class="number">${duration(job.running_seconds || null)}</td>
    <td class="number">${hours(job.gpu_hours)}</td>
  </tr>`;
}
