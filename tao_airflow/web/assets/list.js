import { address, usePolled } from "./api.js";
import { NONE, capitalised, count, duration, hours, metric, moment, percent, shape } from "./format.js";
import { useAddressState } from "./navigation.js";
import { Badge, Chosen, Empty, JobLink, Paging, Pending, Problem, Progress, Table, TaskLinks, Whose, html } from "./parts.js";

const PAGE = 25;
const STATES = ["RUNNING", "PENDING", "COMPLETE", "ERROR", "CANCELED", "UNKNOWN"];
const COLUMNS = ["Job", "State", "DAG / task", "Team / owner", "Shape", "Progress", "#Metric", "Submitted", "#Duration", "#GPU use", "#GPU-hours"];
const NO_FILTER = { q: "", state: "", dag_id: "", run_id: "", name: "", tag: "", team: "", owner: "", offset: "" };

export function ListPage() {
  const [{ ticked, ...filter }, set] = useAddressState({ ...NO_FILTER, ticked: "" });
  const change = (fields) => set({ offset: "", ...fields });
  const { data, error } = usePolled(address("jobs", { ...filter, limit: PAGE }), (list) => (list.up_to_date ? 3 : 1));
  const ids = ticked.split(",").filter(Boolean);
  const ticks = { has: (id) => ids.includes(id), flip: (id) => set({ ticked: (ids.includes(id) ? ids.filter((each) => each !== id) : [...ids, id]).join() }) };

  const dags = [...new Set([...(data?.dag_ids ?? []), filter.dag_id])].filter(Boolean);
  return html`
    <h1 class="hidden">Jobs</h1>
    <div class="toolbar">
      <input type="search" aria-label="Search jobs" placeholder="Search by job, name, tag, team, owner, DAG, task, image or reason  ( / )" maxlength="200"
        value=${filter.q} onInput=${(event) => change({ q: event.target.value })} />
      <select aria-label="DAG" value=${filter.dag_id} onChange=${(event) => change({ dag_id: event.target.value, run_id: "" })}>
        <option value="">All DAGs</option>
        ${dags.map((dag) => html`<option key=${dag} value=${dag}>${dag}</option>`)}
      </select>
      <${States} counts=${data?.states ?? {}} chosen=${filter.state} choose=${(state) => change({ state })} />
      ${filter.run_id && html`<button onClick=${() => change({ run_id: "" })} title="Show all runs">Run ${filter.run_id} ×</button>`}
      <${Chosen} filter=${filter} keys=${["name", "tag", "team", "owner"]} choose=${change} />
      ${ids.length > 0 && html`<a class="button away" href=${address("compare", { jobs: ticked })}>Compare ${count(ids.length, "job")}</a>
        <button onClick=${() => set({ ticked: "" })}>Untick all</button>`}
    </div>
    ${data ? html`<${Problem} error=${error} stale /><${Jobs} list=${data} filter=${filter} change=${change} ticks=${ticks} />` : html`<${Pending} error=${error} />`}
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

function Jobs({ list, filter, change, ticks }) {
  if (!list.jobs.length) return html`<${Nothing} list=${list} filter=${filter} change=${change} />`;
  const rows = list.jobs.map((job) => html`<${Row} key=${job.id} job=${job} change=${change} ticks=${ticks} />`);
  return html`
    <div class="card jobs"><${Table} label="Jobs" columns=${COLUMNS}>${rows}<//></div>
    <${Paging} offset=${Number(filter.offset)} shown=${rows.length} size=${PAGE} total=${list.total} noun="job" turn=${(offset) => change({ offset })}>
      ${!list.up_to_date && html`<span class="muted">Reading the store…</span>`}
    <//>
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
    ${filter.run_id && html`A job is listed once its preflight has ended. A dry run has none.<br />`}
    <button onClick=${() => change(NO_FILTER)}>Clear the filters</button>
  <//>`;
}

function Row({ job, change, ticks }) {
  const labels = [...(job.name ? [["name", job.name]] : []), ...Object.entries(job.tags).map(([key, value]) => ["tag", `${key}=${value}`])];
  const label = ([key, text]) => html` <button class="tag" title="Show only ${text}" onClick=${() => change({ [key]: text })}>${text}</button>`;
  return html`<tr>
    <th scope="row" class="breaks"><input type="checkbox" aria-label="Compare ${job.id}" disabled=${job.attempt == null} checked=${ticks.has(job.id)} onChange=${() => ticks.flip(job.id)} /><${JobLink} id=${job.id} />${job.attempt > 1 && html` <span class="tag">attempt ${job.attempt}</span>`}${labels.length > 0 && html`<div class="labels">${labels.map(label)}</div>`}</th>
    <td class="wraps"><${Badge} state=${job.state} />${job.state !== "COMPLETE" && job.reason !== "Canceled" && html` <span class="muted small">${job.reason}${job.position && `, position ${job.position}`}</span>`}
      ${job.unwatched && html` <strong class="small">Nobody is watching</strong>`}</td>
    <td class="breaks">
      <${TaskLinks} task=${job.task} />
      ${job.task && html`<div><button class="tag" title="Show only this DAG run" onClick=${() => change({ dag_id: job.task.dag_id, run_id: job.task.run_id })}>${job.task.run_id}</button></div>`}
    </td>
    <${Whose} job=${job} choose=${change} />
    <td>${shape(job)}${job.cluster && job.cluster !== "kubernetes_default" && html`<div class="muted small">on ${job.cluster}</div>`}</td>
    <td><${Progress} epoch=${job.epoch} last=${job.max_epoch} step=${job.step} state=${job.state} /></td>
    <td class="number wraps">${job.metric ? html`<span class="muted small name">${job.metric}</span> ${metric(job.value)}` : NONE}</td>
    <td class="wraps">${moment(job.submitted_at).split(" ").map((part) => html`<span>${part}</span> `)}</td>
    <td class="number">${duration(job.running_seconds || null)}</td>
    <td class="number">${percent(job.utilization)}${job.findings.map((kind) => html`<div class="small">${kind}</div>`)}</td>
    <td class="number">${hours(job.gpu_hours)}</td>
  </tr>`;
}
