// Each view is a page of its own: Airflow copies the frame's address into its own only when the frame loads.
import { render } from "preact";
import { ClusterPage } from "./cluster.js";
import { JobPage } from "./job.js";
import { ListPage } from "./list.js";
import { AIRFLOW, BASE, shareHistory } from "./navigation.js";
import { html } from "./parts.js";
import { ComparePage, SweepPage, SweepsPage } from "./sweeps.js";
import { UsagePage } from "./usage.js";

const [view, id] = location.pathname.slice(BASE.length).split("/");

function Tab({ href, current, children }) {
  return html`<a href=${href} aria-current=${current ? "page" : undefined}>${children}</a>`;
}

function App() {
  const Page = { jobs: JobPage, cluster: ClusterPage, usage: UsagePage, compare: ComparePage, sweeps: id ? SweepPage : SweepsPage }[view] ?? ListPage;
  return html`
    <nav class="tabs" aria-label="TAO">
      <${Tab} href="./" current=${!["cluster", "sweeps", "usage"].includes(view)}>Jobs<//>
      <${Tab} href="sweeps" current=${view === "sweeps"}>Sweeps<//>
      <${Tab} href="cluster" current=${view === "cluster"}>Cluster<//>
      <${Tab} href="usage" current=${view === "usage"}>Usage<//>
      ${!window.frameElement && html`<a class="away" href=${AIRFLOW}>Airflow</a>`}
    </nav>
    <main><${Page} id=${id} /></main>
  `;
}

addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.closest("input, select, dialog")) {
    event.preventDefault();
    search.focus();
  }
});

// Airflow 3.3.0 opens the frame at its first page, whatever the link names.
const linked = document.referrer.split(`/plugin/tao-jobs${BASE}`)[1];
if (window.frameElement && linked && !view && !location.search) {
  location.replace(BASE + linked);
} else {
  shareHistory();
  render(html`<${App} />`, document.body);
}
