// Trials, or any jobs, as a sortable table under their curves. The chart has the rows in view, and the best.
import { useMemo, useState } from "preact/hooks";
import { Overlay } from "./curves.js";
import { NONE, hours, metric } from "./format.js";
import { Badge, Card, Empty, JobLink, Paging, html } from "./parts.js";

const PAGE = 25;
const COLOURS = 6;

const shown = (value) => (value == null ? NONE : typeof value === "object" ? JSON.stringify(value) : String(value));

/** What has no value comes last either way. */
function ordered(rows, valueOf, sign) {
  return rows.toSorted((one, other) => {
    const [a, b] = [valueOf(one), valueOf(other)];
    if (a == null || b == null) return (a == null) - (b == null);
    return sign * (typeof a === "number" && typeof b === "number" ? a - b : shown(a).localeCompare(shown(b), "en", { numeric: true }));
  });
}

function columnsOf(found) {
  return [
    ...(found.id ? [{ id: "number", title: "Trial", of: (row) => row.number }] : []),
    { id: "job", title: "Job", of: (row) => row.job_id },
    { id: "state", title: "State", of: (row) => row.state },
    { id: "value", title: found.metric || "Metric", of: (row) => row.value, number: true },
    ...found.keys.map((key) => ({ id: `params.${key}`, title: key, of: (row) => row.params[key] })),
    { id: "gpu_hours", title: "GPU-hours", of: (row) => row.gpu_hours, number: true },
  ];
}

export function Trials({ found, view, change, noun }) {
  const [pointed, setPointed] = useState(null);
  const columns = columnsOf(found);
  const bestFirst = found.direction === "maximize" ? "-value" : "value";
  const sort = view.sort || bestFirst;
  const [sign, sortedBy] = sort[0] === "-" ? [-1, sort.slice(1)] : [1, sort];
  const offset = Math.min(Math.max(Number(view.offset) || 0, 0), Math.max(found.trials.length - 1, 0));
  const isBest = (row) => row.job_id != null && row.job_id === found.best?.job_id;
  const [rows, drawn] = useMemo(() => {
    const inView = ordered(found.trials, (columns.find(({ id }) => id === sortedBy) ?? columns[0]).of, sign).slice(offset, offset + PAGE);
    const withCurves = [...new Set([...found.trials.filter(isBest), ...inView])].filter((row) => row.curve.length);
    return [inView, withCurves.filter((row) => row.axis === withCurves[0].axis)];
  }, [found, sort, offset]);
  if (!rows.length) return html`<${Empty} title="No trials yet">The first appears here in a moment.<//>`;

  const lines = drawn.map((row) => ({ name: row.job_id, points: row.curve, bold: isBest(row) }));
  const head = ({ id, title, number }) => html`<th scope="col" key=${id} class=${number ? "number" : ""}
    aria-sort=${id !== sortedBy ? undefined : sign > 0 ? "ascending" : "descending"}>
    <button class="sorts" onClick=${() => change({ sort: id === sortedBy && sign > 0 ? `-${id}` : id, offset: "" })}>${title}</button>
  </th>`;
  const row = (each) => html`<tr key=${each.number ?? each.job_id} class=${isBest(each) ? "best" : ""}
    onMouseEnter=${() => setPointed(each.job_id)} onFocusIn=${() => setPointed(each.job_id)}>
    ${found.id && html`<td>${each.number}</td>`}
    <th scope="row">
      <i class="dot ${drawn.includes(each) ? `colour-${drawn.indexOf(each) % COLOURS}` : "blank"}"></i>
      ${" "}${each.job_id ? html`<${JobLink} id=${each.job_id} />` : NONE}${isBest(each) && html` <span class="badge state-COMPLETE">Best</span>`}
    </th>
    <td title=${each.message}><${Badge} state=${each.state} />${["ERROR", "PENDING"].includes(each.state) && html` <span class="muted small">${each.reason}</span>`}</td>
    <td class="number">${metric(each.value)}</td>
    ${found.keys.map((key) => html`<td class="setting">${shown(each.params[key])}</td>`)}
    <td class="number">${hours(each.gpu_hours)}</td>
  </tr>`;
  return html`
    <${Card} title="Curves">
      ${lines.length
        ? html`<${Overlay} title=${found.metric} axis=${drawn[0].axis} lines=${lines} pointed=${pointed} />`
        : html`<${Empty} title="No curves">None of these has reported ${found.metric || "a metric"}.<//>`}
    <//>
    <div class="card"><div class="scrolls">
      <table aria-label=${found.id ? "Trials" : "Jobs"} onMouseLeave=${() => setPointed(null)}>
        <thead><tr>${columns.map(head)}</tr></thead>
        <tbody>${rows.map(row)}</tbody>
      </table>
    </div></div>
    <${Paging} offset=${offset} shown=${rows.length} size=${PAGE} total=${found.trials.length} noun=${noun} turn=${(to) => change({ offset: to })} />
  `;
}
