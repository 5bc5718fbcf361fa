// Start a job and follow it: its progress, a way to stop it, its messages, and then its result or its refusal.

import { address, get, poll, post, Refused, refusalsOf } from "../lib/api.js";
import { destroyCharts } from "../lib/charts.js";
import { fill, h, refill } from "../lib/dom.js";
import { explained } from "../lib/explained.js";
import { duration, size } from "../lib/format.js";
import { message, t } from "../lib/i18n.js";
import { button, fold, notice, textBlock, waiting } from "./widgets.js";

export const isActive = (job) => ["waiting", "running", "stopping"].includes(job.state);

export const waitingText = () => t("Waiting for earlier jobs to free the memory. It starts by itself.");

/** Call `send(false)`. If a run's own file names code, ask the user, and call `send(true)` if they agree. */
export async function withConsent(send) {
  try {
    return await send(false);
  } catch (error) {
    if (!error.needsConsent) throw error;
    if (confirm(`${message(error.message)}\n${t("Run it only if you trust it. Go on?")}`)) return send(true);
    throw new Refused({ refusals: [] });
  }
}

/** A bar, with what is known of the progress. Its `show` takes a job. */
export function progressView(label) {
  const [bar, text, line] = [h("progress", { "aria-label": label }), h("span"), h("small")];
  const element = h(".stack.tight", bar, text, line);
  element.show = ({ state, progress, log, created, fetched_bytes: fetched }, activity = label) => {
    if (progress) bar.value = progress.done / progress.total;
    else bar.removeAttribute("value");
    const time = progress
      ? t("about {0} left", duration(progress.seconds_left))
      : duration(Math.max(Date.now() / 1000 - created, 0));
    fill(text, { waiting: waitingText(), stopping: t("Stopping…") }[state] ?? `${activity} · ${time}`);
    const last = explained((log.at(-1) ?? "").replace(/^Warning: /, ""));
    fill(line, !progress && last, fetched != null && ` · ${t("{0} saved so far", size(fetched))}`);
  };
  return element;
}

export const logFold = (log) => log.length > 0 && fold(t("Messages from glmtune"), textBlock(log.join("\n")));

export function warnings(log) {
  const texts = log.filter((line) => line.startsWith("Warning: ")).map((line) => line.slice("Warning: ".length));
  return texts.map((text) => notice("warn", null, explained(text)));
}

export function downloads(job, style = "") {
  const href = (name) => address("api/job/download", { job: job.id, name });
  return job.files.map(({ name, bytes }) =>
    h(`a.button${style}`, { href: href(name), download: name }, t("Download {0} ({1})", name, size(bytes))),
  );
}

export class JobView {
  element = h(".stack");
  #following = new AbortController();

  /** `render(job)` shows a finished job. `form` shows refusals. `label` says what the wait is for. */
  constructor(signal, form, label, render) {
    Object.assign(this, { signal, form, label, render });
  }

  /** Submit `request`, and return the job once it has ended. `onSubmit` is given its id before that. */
  async start(request, onSubmit) {
    this.form.refuse([]);
    this.clear();
    fill(this.element, waiting(this.label));
    try {
      const { id } = await withConsent((agrees) => post("jobs", {}, { ...request, allows_code: agrees }));
      onSubmit?.(id);
      return await this.follow(id, true);
    } catch (error) {
      this.clear();
      this.form.refuse(refusalsOf(error));
      return undefined;
    }
  }

  /** Show a job until it ends. Only one that `isNew` scrolls the page. */
  async follow(id, isNew = false) {
    this.clear();
    if (isNew) fill(this.element, waiting(this.label));
    const signal = AbortSignal.any([this.signal, this.#following.signal]);
    const [progress, stopping] = [progressView(this.label), h(".row")];
    const look = async () => {
      const job = await get("job", { job: id });
      if (!isActive(job) || signal.aborted) return job;
      if (!progress.isConnected) fill(this.element, progress, stopping);
      progress.show(job);
      const label = job.state === "stopping" ? t("Stop at once") : t("Stop");
      refill(stopping, label, () => button(label, () => post("job/stop", { job: id }), ".small"));
      return undefined;
    };
    const job = await poll(signal, look, 500).catch(() => void this.clear()); // Its record has been removed.
    if (!job) return undefined;
    this.form.refuse(job.refusals, isNew);
    fill(this.element, job.state === "finished" ? this.render(job) : endNotice(job), logFold(job.log));
    if (isNew && job.state === "finished") this.element.scrollIntoView({ block: "nearest" });
    return job;
  }

  clear() {
    this.#following.abort();
    this.#following = new AbortController();
    destroyCharts(this.element);
    fill(this.element);
  }
}

function endNotice({ state }) {
  if (state === "killed")
    return notice(
      "bad",
      t("The job ended without a result."),
      t("Something outside glmtune ended it, often for lack of memory. Try again."),
    );
  return state === "stopped" && notice("plain", null, t("Stopped."));
}
