import { useState } from "preact/hooks";
import { address, request, usePolled } from "./api.js";
import { NONE, count, duration, hours, moment, shape } from "./format.js";
import { Waste } from "./gpus.js";
import { useAddressState } from "./navigation.js";
import { Card, Chosen, Empty, JobLink, Pending, Problem, Table, TaskLinks, Whose, html } from "./parts.js";

const MOST_CELLS = 16;
const PERIODS = [[1, "Last 24 hours"], [7, "Last 7 days"], [30, "Last 30 days"], [36500, "All time"]];

export function ClusterPage() {
  const [{ days, ...whose }, change] = useAddressState({ days: "", team: "", owner: "" });
  const [epoch, setEpoch] = useState(0);
  const { data, error } = usePolled(address("cluster", { days }), () => 4, epoch);
  if (!data) return html`<${Pending} error=${error} />`;
  const period = html`<select aria-label="Period" value=${days || 30} onChange=${(event) => change({ days: event.target.value })}>
    ${PERIODS.map(([value, label]) => html`<option value=${value}>${label}</option>`)}
  </select>`;
  return html`
    <h1 class="hidden">Cluster</h1>
    <${Problem} error=${error} stale />
    ${data.clusters.map((cluster) => html`<${Nodes} cluster=${cluster} blamed=${data.blamed} named=${data.clusters.length > 1} />`)}
    ${data.blamed.length > 0 && html`<${Blamed} nodes=${data.blamed} mayForgive=${data.may_forgive} done=${() => setEpoch(epoch + 1)} />`}
    <${Card} title="Waiting" tools=${html`<span class="choices"><${Chosen} filter=${whose} keys=${["team", "owner"]} choose=${change} /></span>`}>
      <${Waiting} waiting=${data.waiting} others=${data.others_waiting} whose=${whose} choose=${change} />
    <//>
    <${Waste} use=${data.gpu_use} />
    <${Card} title="GPU-hours by DAG" tools=${period}><${Hours} dags=${data.gpu_hours} /><//>
  `;
}

function Nodes({ cluster: { conn_id: connection, context, nodes, problem }, blamed, named }) {
  const sum = (key, among = nodes) => among.reduce((total, node) => total + node[key], 0);
  const blameOf = (node) => blamed.find((each) => each.node === node.name);
  const avoided = sum("free", nodes.filter((node) => blameOf(node)?.avoided));
  const known = nodes.length > 0 && !problem;
  const totals = known && html`<span><strong>${sum("free")} free</strong>${avoided > 0 && `, ${avoided} of them on avoided nodes`}<span class="muted"> · ${sum("used")} used · ${sum("total")} in all</span></span>`;
  return html`<${Card} title=${named ? `GPUs of ${connection} ${context}` : "GPUs by node"} tools=${totals}>
    ${problem && html`<p class="notice state-UNKNOWN" role="alert">${problem}</p>`}
    ${nodes.length > 0
      ? html`<${Table} label="Nodes" columns=${["Node", "Kind", "GPUs", "#Used", "#Free", "Held by"]}>
          ${nodes.map((node) => html`<${Node} key=${node.name + node.resource} node=${node} blame=${blameOf(node)} />`)}
        <//>`
      : !problem && html`<${Empty} title="No node has GPUs">Check that the NVIDIA GPU Operator's device plugin runs. An autoscaled cluster adds nodes when a job asks.<//>`}
  <//>`;
}

function Node({ node, blame }) {
  const holder = ({ job_id: id, pod, gpus }) =>
    html`<li>${id ? html`<${JobLink} id=${id} />` : (pod ?? "Other workloads")} <span class="muted">× ${gpus}</span></li>`;
  const ours = node.holders.reduce((total, each) => total + (each.job_id ? each.gpus : 0), 0);
  const cell = (_, at) => html`<i class=${at < ours ? "ours" : at < node.used ? "others" : at < node.used + node.free ? "" : "off"}></i>`;
  return html`<tr>
    <th scope="row">${node.name}${node.status !== "Ready" && html` <span class="badge state-UNKNOWN">${node.status}</span>`}${blame && html` <span class="badge state-ERROR">${blame.avoided ? "Avoided" : "Blamed"}</span>`}</th>
    <td>${node.product ?? node.resource}</td>
    <td>
      ${node.total <= MOST_CELLS
        ? html`<span class="cells" role="img" aria-label=${count(node.total, "GPU")}>${Array.from({ length: node.total }, cell)}</span>`
        : html`<span class="progress state-RUNNING"><progress max=${node.total} value=${node.used ?? 0} aria-label="Used"></progress>${node.total}</span>`}
    </td>
    <td class="number">${node.used ?? NONE}</td>
    <td class="number">${node.free ?? NONE}</td>
    <td class="wide"><ul class="holders">${node.holders.map(holder)}</ul></td>
  </tr>`;
}

function Blamed({ nodes, mayForgive, done }) {
  const [error, setError] = useState();
  const forgive = (node) => request(`nodes/${encodeURIComponent(node)}/forgive`, { method: "POST" }).then(done, setError);
  const evidence = ({ job_id: id, reason, message, at }) =>
    html`<p><strong>${reason}</strong> in ${id ? html`<${JobLink} id=${id} />` : "another DAG's job"} <time class="muted small">${moment(at)}</time> ${message}</p>`;
  const row = (each) => html`<tr key=${each.cluster + each.node}>
    <th scope="row">${each.node}</th>
    <td>${each.avoided ? moment(each.until) : html`<span class="muted">Not avoided: too many nodes are blamed</span>`}</td>
    <td class="wide">${each.evidence.map(evidence)}</td>
    ${mayForgive && html`<td><button aria-label="Forgive ${each.node}" onClick=${() => forgive(each.node)}>Forgive</button></td>`}
  </tr>`;
  return html`<${Card} title="Blamed nodes">
    <${Problem} error=${error} />
    <${Table} label="Blamed nodes" columns=${["Node", "Avoided until", "Evidence", ...(mayForgive ? ["Action"] : [])]}>${nodes.map(row)}<//>
  <//>`;
}

function Waiting({ waiting: all, others, whose, choose }) {
  const waiting = all.filter((each) => ["team", "owner"].every((key) => ["", each[key]].includes(whose[key])));
  if (all.length && !waiting.length) return html`<${Empty} title="No waiting job matches" />`;
  const elsewhere = others > 0 && `${count(others, "job")} of DAGs that you may not read ${others > 1 ? "are" : "is"} waiting.`;
  if (!waiting.length) return html`<${Empty} title=${elsewhere ? "None of your jobs is waiting" : "Nothing is waiting"}>${elsewhere}<//>`;
  const row = (each) => html`<tr>
    <th scope="row" class="breaks"><${JobLink} id=${each.job_id} /></th>
    <td class="number">${each.position ?? NONE}</td>
    <td class="number">${each.priority ?? NONE}</td>
    <td class="breaks"><${TaskLinks} task=${each.task} /></td>
    <${Whose} job=${each} choose=${choose} />
    <td>${shape(each)}</td>
    <td class="number">${duration(Date.now() / 1000 - each.since)}</td>
    <td class="wide"><strong>${each.reason}: </strong>${each.message}${each.unwatched && html` <strong class="small">Nobody is watching</strong>`}</td>
  </tr>`;
  return html`
    <${Table} label="Waiting" columns=${["Job", "#Position", "#Priority", "DAG / task", "Team / owner", "Shape", "#For", "Why"]}>${waiting.map(row)}<//>
    ${elsewhere && html`<footer class="muted small">${elsewhere}</footer>`}
  `;
}

function Hours({ dags }) {
  if (!dags.length) return html`<${Empty} title="No GPU time in this period" />`;
  const row = ({ dag_id: id, jobs, gpu_hours: used }) => html`<tr key=${id}>
    <th scope="row">${id ? html`<a href=${address("./", { dag_id: id })}>${id}</a>` : html`<span class="muted">No DAG</span>`}</th>
    <td class="number">${jobs.toLocaleString("en")}</td>
    <td class="number">${hours(used)}</td>
    <td class="wide"><progress class="share" max=${dags[0].gpu_hours} value=${used} aria-label="Of the largest"></progress></td>
  </tr>`;
  return html`<${Table} label="GPU-hours" columns=${["DAG", "#Jobs", "#GPU-hours", "Share"]}>${dags.map(row)}<//>`;
}
