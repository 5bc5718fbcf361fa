// The job as a command and as a YAML file, kept in step with the form. It also shows mistakes as they are typed.

import { post } from "../lib/api.js";
import { h, refill } from "../lib/dom.js";
import { t } from "../lib/i18n.js";
import { copyable } from "./widgets.js";

const PAUSE_MILLISECONDS = 400;

/** `request()` gives the job as it stands. A job on a run has no YAML of its own, since it overrides run.yaml. */
export function jobText(form, request) {
  const element = h(".columns");
  let [timer, latest] = [0, 0];

  async function update(showsMistakes) {
    const [job, number] = [request(), ++latest];
    const described = await post("describe", {}, job).catch(() => undefined); // The banner tells of a lost connection.
    if (!described || number !== latest) return;
    refill(element, [described.yaml, described.command_line], () => [
      !job.run && copyable(t("As a YAML file"), described.yaml),
      copyable(t("As a command"), described.command_line),
    ]);
    // An option that is only missing is no mistake until the job is started.
    const mistakes = described.refusals.filter(({ option }) => option in job.options);
    if (showsMistakes) form.refuse(mistakes, false);
  }

  form.settings.addEventListener("change", () => {
    clearTimeout(timer);
    timer = setTimeout(update, PAUSE_MILLISECONDS, true);
  });
  update(false);
  return element;
}
