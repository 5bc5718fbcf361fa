// A job that only looks at the draft: `inspect` or `plan`. Its result stays until the settings change.

import { post } from "../lib/api.js";
import { memory } from "../lib/settings.js";

/** `options()` gives the job's options. Returns a function that gives the ended job, and starts one if there is none. */
export function preview(command, view, settings, options) {
  const key = () => JSON.stringify(options());
  let last = memory.get(command);
  let ended = last?.key === key() ? view.follow(last.id) : undefined;

  settings.addEventListener("change", () => {
    if (!ended || last?.key === key()) return;
    ended = undefined;
    view.clear();
    view.form.refuse([]);
    if (last) post("job/stop", { job: last.id }).catch(() => {}); // It has probably ended long ago.
  });

  return async ({ reuse = false } = {}) => {
    const earlier = reuse && (await ended);
    if (earlier?.state === "finished") return earlier;
    const started = key();
    ended = view.start({ command, options: options() }, (id) => memory.set(command, (last = { id, key: started })));
    const job = await ended;
    return started === key() ? job : undefined;
  };
}
