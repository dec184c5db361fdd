// Inside Airflow, the history is Airflow's alone. A frame's own entries die with it, at a reload or on a visit to a task.
import { useLayoutEffect, useState } from "preact/hooks";
import { address } from "./api.js";

export const BASE = new URL(document.baseURI).pathname;
export const AIRFLOW = new URL("..", document.baseURI).pathname;
const FRAMED = `${AIRFLOW}plugin/tao-jobs`;

const here = () => location.pathname + location.search;
const isFramed = () => Boolean(window.frameElement) && `${parent.location.pathname}/`.startsWith(`${FRAMED}/`);
const push = (path) => parent.history.pushState({ idx: (parent.history.state?.idx ?? 0) + 1 }, "", path);

function followLink(event) {
  const link = event.target.closest("a[href]:not([download])");
  if (!link || link.origin !== location.origin || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  const [airflow, path] = [parent, link.pathname + link.search];
  if (path.startsWith(BASE)) {
    if (path !== here()) push(FRAMED + path);
    location.replace(path);
  } else {
    // The frame may not navigate Airflow, so it hands the address to Airflow's router.
    push(path);
    airflow.dispatchEvent(new airflow.PopStateEvent("popstate"));
  }
}

function followHistory() {
  const path = (parent.location.pathname.slice(FRAMED.length) || BASE) + parent.location.search;
  if (isFramed() && path.startsWith(BASE) && path !== here()) location.replace(path);
}

export function shareHistory() {
  if (!isFramed()) return;
  const airflow = parent;
  addEventListener("click", followLink);
  airflow.addEventListener("popstate", followHistory);
  addEventListener("pagehide", (event) => event.persisted || airflow.removeEventListener("popstate", followHistory));
}

/** A view's choices, which live in the address so that a reload or a shared link shows the same. */
export function useAddressState(blank) {
  const [state, setState] = useState({ ...blank, ...Object.fromEntries(new URLSearchParams(location.search)) });
  useLayoutEffect(() => {
    history.replaceState(null, "", address(location.pathname, state));
    if (isFramed()) parent.history.replaceState(parent.history.state, "", FRAMED + here());
  }, [state]);
  return [state, (fields) => setState((old) => ({ ...old, ...fields }))];
}
