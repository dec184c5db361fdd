import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { address, jsonLines, request, usePolled } from "./api.js";
import { count } from "./format.js";
import { Card, Empty, Pending, Problem, html } from "./parts.js";

export function Logs({ job }) {
  const [rank, setRank] = useState(String(job.rank ?? 0));
  const [typed, setTyped] = useState("");
  const [search, setSearch] = useState(null);
  const path = `jobs/${job.id}/logs`;
  function submit(event) {
    event.preventDefault();
    setSearch(typed ? { text: typed } : null);
  }
  function type(event) {
    setTyped(event.target.value);
    if (!event.target.value) setSearch(null);
  }
  const tools = html`<form class="toolbar" role="search" onSubmit=${submit}>
    ${job.num_nodes > 1 &&
    html`<select aria-label="Rank" value=${rank} onChange=${(event) => setRank(event.target.value)}>
      ${Array.from({ length: job.num_nodes }, (_, each) => html`<option value=${each}>Rank ${each}</option>`)}
      <option value="">All ranks</option>
    </select>`}
    <input type="search" aria-label="Search the logs" placeholder="Search the whole log  ( / )" maxlength="200" value=${typed} onInput=${type} />
    <button>Search</button>
    <a class="button" href="api/${address(`${path}/download`, { rank })}" download>Download</a>
  </form>`;
  return html`<${Card} title="Logs" tools=${tools}>
    ${search ? html`<${Matches} path=${path} retried=${job.attempts.length > 1} rank=${rank} search=${search} />` : html`<${Tail} key=${rank} path=${path} rank=${rank} ended=${job.settled} />`}
  <//>`;
}

function Warnings({ warnings = [] }) {
  return warnings.map((warning) => html`<p class="notice state-UNKNOWN">${warning}</p>`);
}

function Tail({ path, rank, ended }) {
  const { data, error } = usePolled(address(path, { rank }), () => (ended ? null : 2), ended);
  const box = useRef();
  const [following, setFollowing] = useState(true);
  // Whoever scrolls up is reading, so the text holds still until they return to its end.
  const shown = useRef();
  if (following || !shown.current) shown.current = data;
  useLayoutEffect(() => {
    if (following) box.current?.scrollTo({ top: box.current.scrollHeight });
  }, [data, following]);
  if (!data) return html`<${Pending} error=${error} />`;

  const { streams } = shown.current;
  const scrolled = ({ target }) => setFollowing(target.scrollHeight - target.scrollTop - target.clientHeight < 24);
  const stream = ({ rank: own, pod, container, lines }) =>
    html`${streams.length > 1 && html`<b>rank ${own} · ${pod} · ${container}</b>`}<div>${lines.join("\n")}</div>`;
  const cut = streams.some((each) => each.truncated) ? "These are the last lines. Search and download cover all of them." : "";
  return html`
    <${Problem} error=${error} stale /><${Warnings} warnings=${data.warnings} />
    ${streams.some((each) => each.lines.length)
      ? html`<pre class="code" ref=${box} tabindex="0" role="region" aria-label="Output" onScroll=${scrolled}>${streams.map(stream)}</pre>
          <footer class="muted small">${ended ? "Archived." : following ? "Live." : "Paused; scroll to the end to follow."} ${cut}</footer>`
      : html`<${Empty} title=${ended ? "No output" : "No output yet"}>${ended ? "Nothing was printed." : "It appears here once the container prints."}<//>`}
  `;
}

function Matches({ path, retried, rank, search }) {
  const [{ matches, bytes, end, error }, setState] = useState({ matches: [], bytes: 0 });
  useEffect(() => {
    const leaving = new AbortController();
    let state = { matches: [], bytes: 0 };
    const update = (change) => leaving.signal.aborted || setState((state = { ...state, ...change }));
    async function read() {
      update({});
      const response = await request(address(`${path}/search`, { rank, q: search.text }), { signal: leaving.signal });
      for await (const item of jsonLines(response)) {
        const found = item.matches?.map(([line, text]) => ({ attempt: item.attempt, rank: item.rank, line, text }));
        update(item.done ? { end: item } : { matches: [...state.matches, ...found], bytes: state.bytes + item.bytes });
      }
      if (!state.end) throw new Error("The connection broke before the search ended. Search again.");
    }
    read().catch((failure) => update({ error: failure }));
    return () => leaving.abort();
  }, [rank, search]);

  const match = (each) => html`<div><i>${retried ? `attempt ${each.attempt}, ` : ""}${rank === "" ? `rank ${each.rank}: ` : ""}${each.line}</i>${marked(each.text, search.text)}</div>`;
  const total = count(matches.length, "matching line");
  const summary = !end ? `Searching… ${total} in ${Math.round(bytes / 1e6)} MB.` : end.truncated ? `The first ${total}.` : `${total}.`;
  return html`
    <${Problem} error=${error} /><${Warnings} warnings=${end?.warnings} />
    ${matches.length > 0 && html`<pre class="code" tabindex="0" role="region" aria-label="Matches">${matches.map(match)}</pre>`}
    ${!error && html`<footer class="muted small" role="status">${summary} Empty the search field to see the log again.</footer>`}
  `;
}

function marked(line, text) {
  const pieces = line.split(new RegExp(`(${text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i"));
  return pieces.map((piece, index) => (index % 2 ? html`<mark>${piece}</mark>` : piece));
}
