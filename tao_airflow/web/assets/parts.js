// What the views share. Values reach the document only through `html`, which never takes them for markup.
import htm from "htm";
import { h } from "preact";
import { NONE, capitalised, count } from "./format.js";
import { AIRFLOW } from "./navigation.js";

export const html = htm.bind(h);

export function Badge({ state }) {
  return html`<span class="badge state-${state}">${capitalised(state)}</span>`;
}

/** Or to a sweep, whose id says that it is one. */
export function JobLink({ id }) {
  return html`<a href="${id.startsWith("sweep.") ? "sweeps" : "jobs"}/${encodeURIComponent(id)}">${id}</a>`;
}

export function TaskLinks({ task }) {
  if (!task) return html`<span class="muted">No DAG</span>`;
  const mapped = task.map_index >= 0;
  const name = task.task_id + (mapped ? ` [${task.map_index}]` : "");
  if (!task.local) return html`<span title="In the Airflow at ${task.airflow}">${task.dag_id} / ${name}</span>`;
  const [dag, run, id] = [task.dag_id, task.run_id, task.task_id].map(encodeURIComponent);
  const instance = `dags/${dag}/runs/${run}/tasks/${id}${mapped ? `/mapped/${task.map_index}` : ""}`;
  return html`<span class="task">
    <a href="${AIRFLOW}dags/${dag}">${task.dag_id}</a><span class="muted"> / </span><a href=${AIRFLOW + instance}>${name}</a>
  </span>`;
}

/** A click on either shows only its jobs. */
export function Whose({ job, choose }) {
  const button = (key) => job[key] && html`<div><button class="tag" title="Show only the ${key} ${job[key]}" onClick=${() => choose({ [key]: job[key] })}>${job[key]}</button></div>`;
  return html`<td class="whose">${job.team ? ["team", "owner"].map(button) : NONE}</td>`;
}

/** The filters of these `keys` that are set. A click drops one. */
export function Chosen({ filter, keys, choose }) {
  return keys.map((key) => filter[key] && html`<button key=${key} onClick=${() => choose({ [key]: "" })} title="Show all">${filter[key]} ×</button>`);
}

/** Epochs count from 0, as in TAO's log and checkpoints. One is reported when it has finished. */
export function Progress({ epoch, last, step, state }) {
  if (!Number.isFinite(epoch) && Number.isInteger(step)) return html`<span>Step ${step}</span>`;
  if (!Number.isFinite(epoch)) return html`<span class="muted">${NONE}</span>`;
  if (!Number.isInteger(last)) return html`<span>Epoch ${epoch}</span>`;
  return html`<span class="progress state-${state}">
    <progress max=${last + 1} value=${Number.isInteger(epoch) ? epoch + 1 : epoch} aria-label="Epochs"></progress><span>${epoch} of 0–${last}</span>
  </span>`;
}

export function Problem({ error, stale }) {
  if (!error) return null;
  const text =
    error.status === 401
      ? html`Your session has ended. <a href=${location.href}>Log in again</a>`
      : `${error.message}${stale ? " This is the last known state; trying again." : ""}`;
  return html`<p class="notice state-ERROR" role="alert">${text}</p>`;
}

export function Pending({ error }) {
  return error ? html`<${Problem} error=${error} />` : html`<p class="empty" role="status">Loading…</p>`;
}

export function Empty({ title, children }) {
  return html`<div class="empty"><strong>${title}</strong><p>${children}</p></div>`;
}

export function Card({ title, tools, children }) {
  return html`<section class="card" aria-label=${title}>
    <header><h2>${title}</h2>${tools}</header>
    ${children}
  </section>`;
}

/** `columns` are names; one that begins with `#` holds numbers. */
export function Table({ label, columns, children }) {
  const heads = columns.map((name) => html`<th scope="col" class=${name[0] === "#" ? "number" : ""}>${name.replace("#", "")}</th>`);
  return html`<div class="scrolls">
    <table aria-label=${label}>
      <thead><tr>${heads}</tr></thead>
      <tbody>${children}</tbody>
    </table>
  </div>`;
}

export function Paging({ offset, shown, size, total, noun, turn, children }) {
  // Not `disabled`, which would drop the keyboard's focus on the last page.
  const button = (label, to, possible) => html`<button aria-disabled=${!possible} onClick=${() => possible && turn(to || "")}>${label}</button>`;
  return html`<div class="toolbar paging">
    <span class="muted" role="status">${offset + 1}–${offset + shown} of ${count(total, noun)}</span>
    ${children} ${button("Previous", Math.max(offset - size, 0), offset > 0)} ${button("Next", offset + size, offset + size < total)}
  </div>`;
}
