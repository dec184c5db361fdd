import { useRef, useState } from "preact/hooks";
import { request } from "./api.js";
import { Problem, html } from "./parts.js";

/** `children` say what will happen. */
export function Cancel({ id, path, label, force, done, children }) {
  const dialog = useRef();
  const [{ busy, error }, setState] = useState({});
  async function cancel() {
    setState({ busy: true });
    try {
      await request(path, { method: "POST" });
      dialog.current?.close();
      done();
    } catch (failure) {
      setState({ error: failure });
    }
  }
  return html`
    <button class="danger away" onClick=${() => dialog.current.showModal()}>${label}</button>
    <dialog ref=${dialog} aria-labelledby="question">
      <h2 id="question">${force ? `Close ${id} by force?` : `Cancel ${id}?`}</h2>
      <p>${children}</p>
      <${Problem} error=${error} />
      <div class="toolbar">
        <button class="away" autofocus onClick=${() => dialog.current.close()}>${force ? "Leave it open" : "Keep it running"}</button>
        <button class="danger solid" disabled=${busy} onClick=${cancel}>${force ? "Yes, close it" : "Yes, cancel it"}</button>
      </div>
    </dialog>
  `;
}
