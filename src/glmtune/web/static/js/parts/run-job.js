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

/** `picked` is from `runPicker`. The run's last job of this kind is shown again, whether it has ended or not. */
export function runJob({ signal, picked, form, verb, label, render }) {
  const { settings } = form;
  settings.task = picked.run.task;
  const request = () => ({
    command: settings.command,
    run: picked.run.name,
    options: { ...picked.options, ...settings.options() },
  });
  const view = new JobView(signal, form, label, (job) => [render(job), warnings(job.log)]);
  get("jobs", { run: picked.run.name, command: settings.command }).then(([last]) => last && view.follow(last));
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
