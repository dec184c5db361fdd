import { useEffect, useState } from "preact/hooks";
import { address, usePolled } from "./api.js";
import { Cancel } from "./cancel.js";
import { hours, metric, moment } from "./format.js";
import { useAddressState } from "./navigation.js";
import { Badge, Empty, JobLink, Pending, Problem, Table, TaskLinks, html } from "./parts.js";
import { Trials } from "./trials.js";

const stateOf = (sweep) => (sweep.stopping ? "STOPPING" : sweep.state);

export function SweepsPage() {
  const { data, error } = usePolled("sweeps", () => 5);
  if (!data) return html`<${Pending} error=${error} />`;
  if (!data.sweeps.length) {
    return html`<${Empty} title="No sweeps yet">Trigger a DAG that has a <code>TaoSweepOperator</code>, or run <code>tao-airflow sweep</code>.<//>`;
  }
  const row = (sweep) => html`<tr key=${sweep.id}>
    <th scope="row" class="breaks"><${JobLink} id=${sweep.id} /></th>
    <td><${Badge} state=${stateOf(sweep)} />${sweep.warnings.length > 0 && html` <strong class="small">Nobody is watching</strong>`}</td>
    <td class="breaks"><${TaskLinks} task=${sweep.task} /></td>
    <td>${moment(sweep.opened_at)}</td>
    <td class="number">${sweep.trials}</td>
    <td class="number"><span class="muted small">${sweep.metric}</span> ${metric(sweep.best?.value)}</td>
    <td class="number">${hours(sweep.gpu_hours)}</td>
  </tr>`;
  return html`
    <h1 class="hidden">Sweeps</h1>
    <${Problem} error=${error} stale />
    <div class="card"><${Table} label="Sweeps" columns=${["Sweep", "State", "DAG / task", "Started", "#Trials", "#Best", "#GPU-hours"]}>${data.sweeps.map(row)}<//></div>
  `;
}

export function SweepPage({ id }) {
  const [epoch, setEpoch] = useState(0);
  const [view, change] = useAddressState({ sort: "", offset: "" });
  const { data: sweep, error } = usePolled(`sweeps/${id}`, (found) => (found.state === "RUNNING" ? 3 : null), epoch);
  useEffect(() => void (document.title = `${id} - TAO jobs`), [id]);
  if (error?.status === 404) return html`<${Empty} title="Sweep not found">${error.message}<br /><a href="sweeps">All sweeps</a><//>`;
  if (!sweep) return html`<${Pending} error=${error} />`;
  return html`
    <div class="toolbar title">
      <h1>${sweep.id}</h1>
      <span role="status"><${Badge} state=${stateOf(sweep)} /></span>
      <${TaskLinks} task=${sweep.task} />
      ${sweep.may_cancel &&
      html`<${Cancel} id=${sweep.id} path="sweeps/${sweep.id}/cancel" label="Cancel sweep" done=${() => setEpoch(epoch + 1)}>
        Every running trial is stopped, and no more are started. Results are kept, and the sweep's task fails.
      <//>`}
    </div>
    <${Problem} error=${error} stale />
    <section class="notice state-${stateOf(sweep)}" aria-label="Summary">
      <p>${sweep.message} <span class="muted small">${hours(sweep.gpu_hours)} GPU-hours · seed ${sweep.seed}</span></p>
      ${sweep.warnings.map((warning) => html`<p><strong>Warning: </strong>${warning}</p>`)}
      ${sweep.suggestion && html`<p><strong>Fix: </strong>${sweep.suggestion}</p>`}
    </section>
    <${Trials} found=${sweep} view=${view} change=${change} noun="trial" />
  `;
}

export function ComparePage() {
  const [view, change] = useAddressState({ jobs: "", metric: "", sort: "", offset: "" });
  const isLive = (found) => found.trials.some(({ state }) => ["RUNNING", "PENDING", "UNKNOWN"].includes(state));
  const { data, error } = usePolled(address("compare", { jobs: view.jobs || ",", metric: view.metric }), (found) => (isLive(found) ? 3 : null));
  if (!data) return html`<${Pending} error=${error} />`;
  const choice = html`<select aria-label="Metric" value=${data.metric} onChange=${(event) => change({ metric: event.target.value })}>
    ${data.metrics.map((name) => html`<option key=${name} value=${name}>${name}</option>`)}
  </select>`;
  return html`
    <div class="toolbar title">
      <h1>Comparison</h1>
      ${data.metrics.length > 0 && choice}
      <span class="muted">${data.keys.length ? "Only the settings that differ are shown." : "These jobs have the same settings."}</span>
      <a class="away" href=${address("./", { ticked: view.jobs })}>Choose other jobs</a>
    </div>
    <${Problem} error=${error} stale />
    <${Trials} found=${data} view=${view} change=${change} noun="job" />
  `;
}
