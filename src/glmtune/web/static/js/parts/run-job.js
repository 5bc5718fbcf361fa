// The lower half of a form that uses a run's result: the other settings, the button, the command, and the job.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { t } from "../lib/i18n.js";
import { jobText } from "./job-text.js";
import { JobView, warnings } from "./job-view.js";
import { button, fold } from "./widgets.js";

const FROM_THE_RUN = ["model", "task", "preferences and rewards", "distillation", "rewards"];

/** Leave out the options that the run has settled, apart from `dtype` and the columns, which a new file may need. */
export const isOpenAfterTraining = ({ name, group }) => !FROM_THE_RUN.includes(group) || /^dtype$|_column$/.test(name);

/** `picked` is from `runPicker`. The last job of this kind on its weights is shown again, ended or not. */
export function runJob({ signal, picked, form, verb, label, render }) {
  const { settings } = form;
  settings.task = picked.run.task;
  const request = () => ({
    command: settings.command,
    run: picked.run.name,
    options: { ...picked.options, ...settings.options() },
  });
  const view = new JobView(signal, form, label, (job) => [render(job), warnings(job.log)]);
  const usesTheWeights = ({ options }) => ["adapter", "model"].every((name) => options[name] === picked.options[name]);
  get("jobs", { run: picked.run.name, command: settings.command }).then((jobs) => {
    const last = jobs.find(usesTheWeights);
    if (last) view.follow(last.id);
  });
  return [
    form.rest(isOpenAfterTraining),
    fold(t("The same job in a terminal"), jobText(form, request)),
    form.errors,
    h(
      ".row",
      button(verb, () => view.start(request()), ".primary"),
    ),
    view.element,
  ];
}
