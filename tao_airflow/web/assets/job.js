import { useEffect, useState } from "preact/hooks";
import { address, usePolled } from "./api.js";
import { Cancel } from "./cancel.js";
import { Curves } from "./curves.js";
import { duration, hours, moment, money, shape } from "./format.js";
import { Gpus } from "./gpus.js";
import { Logs } from "./logs.js";
import { Badge, Card, Empty, JobLink, Pending, Problem, Progress, TaskLinks, html } from "./parts.js";

const CAUSES = { ERR_INFRA: "Infrastructure", ERR_PROGRAM: "The job's own" };

export function JobPage({ id }) {
  const [epoch, setEpoch] = useState(0);
  // A job that has ended may still be followed by another attempt.
  const { data: job, error } = usePolled(`jobs/${id}`, (found) => (found.settled ? 15 : 2), epoch);
  useEffect(() => void (document.title = `${id} - TAO jobs`), [id]);
  if (error?.status === 404) return html`<${Empty} title="Job not found">${error.message}<br /><a href="./">All jobs</a><//>`;
  if (!job) return html`<${Pending} error=${error} />`;
  const ours = job.attempt != null;
  return html`
    <div class="toolbar title">
      <h1>${job.id}</h1>
      <span role="status"><${Badge} state=${job.state} /></span>
      <${TaskLinks} task=${job.task} />
      ${(job.may_cancel || job.may_force) && html`<${CancelJob} id=${job.id} force=${job.may_force} done=${() => setEpoch(epoch + 1)} />`}
    </div>
    <${Problem} error=${error} stale />
    <${Diagnosis} job=${job} />
    <${Figures} job=${job} />
    <div class="columns">
      <${Card} title="Curves"><${Curves} curves=${job.curves} ended=${job.settled} /><//>
      <${Card} title="Timeline"><${Timeline} job=${job} /><//>
    </div>
    <${Gpus} job=${job} />
    ${job.may_read_logs ? html`<${Logs} job=${job} />` : html`<${Card} title="Logs"><${NoLogs} job=${job} ours=${ours} /><//>`}
    <${Card} title="Details"><${Details} job=${job} />${ours && html`<${Manifest} id=${job.id} />`}<//>
  `;
}

function Diagnosis({ job }) {
  const latest = job.attempts.at(-1);
  const untroubled = job.state === "COMPLETE" ? !job.suggestion : job.state === "RUNNING" && !job.reason && !job.pods.some((pod) => pod.ended);
  if (untroubled && !job.warnings.length) return null;
  const facts = [
    job.err_class && `${CAUSES[job.err_class]} fault`,
    job.rank != null && `rank ${job.rank}`,
    job.node && `on ${job.node}`,
    job.exit_code != null && `exit code ${job.exit_code}`,
  ];
  return html`<section class="notice state-${job.state}" aria-label="Diagnosis">
    <p>${job.reason && html`<strong>${job.reason}: </strong>`}${job.message}${job.position && ` Position ${job.position} in the queue.`}${job.likely_start && ` Likely to start by ${new Date(job.likely_start).toLocaleString()}.`} <span class="muted small">${facts.filter(Boolean).join(" · ")}</span></p>
    ${job.suggestion && html`<p><strong>Fix: </strong>${job.suggestion}</p>`}
    ${job.warnings.map((warning) => html`<p><strong>Warning: </strong>${warning}</p>`)}
    ${job.log_lines.length > 0 && html`<pre tabindex="0" aria-label="Evidence from the log">${job.log_lines.join("\n")}</pre>`}
    ${latest.id !== job.id && html`<p>It was tried again as <${JobLink} id=${latest.id} /> <${Badge} state=${latest.state} /></p>`}
  </section>`;
}

function Terms({ kind, terms }) {
  const given = Object.entries(terms).filter(([, value]) => value);
  return html`<dl class=${kind}>${given.map(([name, value]) => html`<div key=${name}><dt>${name}</dt><dd>${value}</dd></div>`)}</dl>`;
}

function Figures({ job }) {
  const { epoch, max_epoch: last, step, eta } = job.progress ?? {};
  const terms = {
    [epoch == null && step != null ? "Progress" : "Epochs"]: html`<${Progress} epoch=${epoch} last=${last} step=${step} state=${job.state} />`,
    "Time left": job.state === "RUNNING" && eta && String(eta).replace(/\.\d+$/, ""),
    Shape: shape(job),
    Waiting: duration(job.seconds?.waiting),
    Starting: duration(job.seconds?.starting),
    Running: duration(job.seconds?.running),
    [job.attempt > 1 ? "GPU-hours, with earlier attempts" : "GPU-hours"]: hours(job.gpu_hours),
    Cost: job.cost != null && money(job.cost),
    Goodput: job.goodput != null && html`<${Goodput} job=${job} />`,
  };
  return html`<${Terms} kind="figures card" terms=${terms} />`;
}

function Goodput({ job }) {
  const lost = Object.entries(job.goodput_seconds).filter(([part, seconds]) => part !== "training" && seconds >= 0.5);
  return html`${(100 * job.goodput).toFixed(1)}% <span class="muted small">${lost.map(([part, seconds]) => `${duration(seconds)} ${part}`).join(", ")}</span>`;
}

function Timeline({ job }) {
  const step = ({ ts, state, message }) =>
    html`<li class="state-${state}"><div><${Badge} state=${state} /><time class="muted small">${moment(ts)}</time></div><p>${message}</p></li>`;
  const attempt = ({ id, transitions }, index) => html`
    ${job.attempts.length > 1 && html`<h3>Attempt ${index + 1} · ${id === job.id ? "this one" : html`<${JobLink} id=${id} />`}</h3>`}
    <ol>${transitions.map(step)}</ol>
  `;
  return html`<div class="timeline" tabindex="0" role="group" aria-label="States"><div>${job.attempts.map(attempt)}</div></div>`;
}

function NoLogs({ job, ours }) {
  return ours
    ? html`<${Empty} title="Not for your role">Reading a job's output takes the right to read its DAG's task logs.<//>`
    : html`<${Empty} title="Submitted by another tool">Only its record is here. Its platform is ${job.platform}.<//>`;
}

function describeData({ source, fingerprint, files, size }) {
  const counts = [files != null && `${files.toLocaleString()} ${files === 1 ? "file" : "files"}`, size != null && `${size.toLocaleString()} bytes`];
  return `${source}: ${[fingerprint ?? "no fingerprint", ...counts.filter(Boolean)].join(", ")}`;
}

function Details({ job }) {
  const terms = {
    Name: job.name,
    Owner: job.owner,
    Team: job.team,
    Cluster: job.cluster,
    "Passed over": job.cluster && Object.entries(job.passed_over).map(([name, why]) => `${name}: ${why}`).join(" "),
    Tags: Object.entries(job.tags).map(([key, value]) => `${key}=${value}`).join(", "),
    Code: job.code && `sha256 ${job.code.sha256}${job.code.git_commit ? `, git commit ${job.code.git_commit}${job.code.git_dirty ? " with changes" : ""}` : ""}`,
    Results: job.results_dir,
    "On the volume": /^(pvc|nfs):/.test(job.results_location) && job.results_location,
    Checkpoint: job.checkpoint,
    Image: job.image,
    "Image digest": job.image_digest,
    Data: job.data.length > 0 && job.data.map((set) => html`<div>${describeData(set)}</div>`),
    Command: Array.isArray(job.command) ? JSON.stringify(job.command) : job.command,
    "Kubernetes Job": job.backend_ref,
    Nodes: job.pods.filter((pod) => pod.node).map((pod) => `rank ${pod.rank} on ${pod.node}`).join(", "),
    "DAG run": job.task?.run_id,
    "Resumed from": job.resumed_from && html`<${JobLink} id=${job.resumed_from} />`,
    "Cached from": job.cached_from && html`<${JobLink} id=${job.cached_from} />`,
    "Not cached": job.cache_miss,
    "Parent job": job.parent_job && html`<${Parent} name=${job.parent_job} task=${job.task} />`,
  };
  return html`<${Terms} kind="details" terms=${terms} />`;
}

function Manifest({ id }) {
  const [opened, setOpened] = useState(false);
  const { data, error } = usePolled(opened && `jobs/${id}/manifest`, () => null);
  return html`<details onToggle=${() => setOpened(true)}>
    <summary>Manifest</summary>
    ${data ? html`<pre class="code" tabindex="0" role="region" aria-label="Manifest">${data.yaml}</pre>` : html`<${Pending} error=${error} />`}
  </details>`;
}

/** A job may name anything as its parent. Mapped trials name their DAG run. */
function Parent({ name, task }) {
  if (task && name === `${task.dag_id}/${task.run_id}`) return html`<a href=${address("./", { dag_id: task.dag_id, run_id: task.run_id })}>${name}</a>`;
  if (!/^[A-Za-z0-9][\w.-]*$/.test(name)) return name;
  return html`<${JobLink} id=${name} />`;
}

function CancelJob({ id, force, done }) {
  return html`<${Cancel} id=${id} path="jobs/${id}/cancel${force ? "?force=true" : ""}" label=${force ? "Close by force" : "Cancel job"} force=${force} done=${done}>
    ${force
      ? "Its cluster cannot be reached, so only its record is closed. Do this if the cluster is gone for good. If it comes back, the job runs on until the janitor deletes it."
      : "The trainer gets its grace period to save a checkpoint. Logs and results are kept, and the task that watches the job fails."}
  <//>`;
}
