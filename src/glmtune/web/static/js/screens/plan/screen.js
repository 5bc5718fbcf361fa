// Step 2: choose the model and the method, see whether the job fits, and start it.

import { get, post, refusalsOf } from "../../lib/api.js";
import { fill, h, link } from "../../lib/dom.js";
import { stem } from "../../lib/format.js";
import { t } from "../../lib/i18n.js";
import { draft, memory, SUGGESTED_MODELS } from "../../lib/settings.js";
import { Form } from "../../parts/form.js";
import { jobText } from "../../parts/job-text.js";
import { isActive, JobView } from "../../parts/job-view.js";
import { preview } from "../../parts/preview.js";
import { button, card, emptyState, heading } from "../../parts/widgets.js";
import { verdict } from "./verdict.js";

// Those that the chosen task does not use are hidden.
const IN_VIEW = ["model", "hub", "task", "method", "teacher", "reward", "epochs", "learning_rate", "output"];

export async function planScreen(_, signal) {
  const title = heading(
    t("Model and plan"),
    t("The defaults suit most jobs. glmtune works out whether it fits before anything is trained."),
  );
  const settings = draft();
  if (!settings.values.data) return [title, emptyState(t("Choose your data first."), t("Choose a file"), "data")];
  const runs = await get("runs");
  nameTheRun(settings, runs);
  const form = new Form(settings);
  const request = () => ({ command: "train", options: settings.options() });

  async function submit(plan) {
    try {
      const job = await post("jobs", { plan }, request());
      settings.set({ output: undefined, overwrite: undefined });
      location.hash = link("runs", { run: job.id.replace(/\/\.jobs\/[^/]*$/, "") });
    } catch (error) {
      form.refuse(refusalsOf(error));
    }
  }

  const queueAnyway = runs.some(isActive) && (() => submit());
  const apply = (changes) => (settings.set(changes), plan());
  const view = new JobView(signal, form, t("Working out the plan"), (job) =>
    verdict(job, settings, apply, queueAnyway),
  );
  const plan = preview("plan", view, settings, () => settings.options());

  async function start() {
    const planned = await plan({ reuse: true });
    if (planned?.state !== "finished") return;
    if (planned.result.fits === false) view.element.scrollIntoView({ block: "start" });
    else await submit(planned.id);
  }

  const data = h("p");
  const showData = () => fill(data, t("It learns from {0}", settings.values.data?.join(", ") ?? "–"));
  settings.addEventListener("change", showData);
  showData();

  const buttons = h(".row", button(t("Check the plan"), plan), button(t("Start training"), start, ".primary"));
  return [
    title,
    card(t("Settings"), data, form.fields(IN_VIEW, { model: { suggestions: SUGGESTED_MODELS } }), form.rest()),
    card(t("Will it fit, and how long will it take?"), form.errors, buttons, view.element),
    card(t("The same job in a terminal"), jobText(form, request)),
  ];
}

/** Name the run after its data, unless the user has named it. */
function nameTheRun(settings, runs) {
  if (settings.values.output && settings.values.output !== memory.get("suggested-output")) return;
  const base = `runs/${stem(settings.values.data[0])
    .replace(/[^\p{L}\p{N}_-]+/gu, "-")
    .slice(0, 40)}`;
  let number = 1;
  while (runs.some(({ name }) => name === `${base}-${number}`)) number += 1;
  memory.set("suggested-output", `${base}-${number}`);
  settings.set({ output: `${base}-${number}` });
}
