import { useEffect, useState } from "preact/hooks";

const RETRY_SECONDS = 5;

export function address(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== "" && value != null);
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/** The response, or an Error with a `status` and a message to show. */
export async function request(path, options) {
  let response;
  try {
    response = await fetch(`api/${path}`, options);
  } catch {
    throw new Error("Airflow does not answer. Check your connection.");
  }
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  const message = typeof detail === "string" ? detail : `Airflow answered ${response.status}. Its API server's log says why.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function* jsonLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

/**
 * Keeps `data` fresh while the page is visible. `pause(data)` gives the seconds until the next request, or null for none.
 * The last good data stays through an error, and until a changed `path` has answered. A changed `epoch` asks at once.
 */
export function usePolled(path, pause, epoch) {
  const [state, setState] = useState({});
  useEffect(() => {
    const leaving = new AbortController();
    const { signal } = leaving;
    let timer;
    async function poll() {
      if (document.hidden) {
        document.addEventListener("visibilitychange", poll, { once: true, signal });
        return;
      }
      const answer = await request(path, { signal })
        .then(async (response) => ({ data: await response.json(), path, error: null }))
        .catch((error) => ({ error }));
      if (signal.aborted) return;
      setState((old) => ({ ...old, ...answer }));
      const seconds = answer.error ? RETRY_SECONDS : pause(answer.data);
      if (seconds) timer = setTimeout(poll, seconds * 1000);
    }
    if (path) poll();
    return () => {
      leaving.abort();
      clearTimeout(timer);
    };
  }, [path, epoch]);
  return state;
}
