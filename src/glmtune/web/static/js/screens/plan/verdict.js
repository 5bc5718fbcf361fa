// The result of `plan`: whether the job fits, its memory and time, and the changes that would make it fit.

import { memoryChart } from "../../lib/charts.js";
import { h } from "../../lib/dom.js";
import { explained } from "../../lib/explained.js";
import { count, duration, size } from "../../lib/format.js";
import { describeOption, message, named, t } from "../../lib/i18n.js";
import { warnings } from "../../parts/job-view.js";
import { button, figures, fold, notice, table } from "../../parts/widgets.js";

/** `apply` is given a remedy's changes. `queue`, if other jobs are running, starts this one after them. */
export function verdict({ result, log }, settings, apply, queue) {
  const { fits, plan } = result;
  const needs = t("It needs {0} of memory, and {1} can be used.", size(result.peak_bytes), size(result.usable_bytes));
  const isSlow = fits && Boolean(plan.streaming || plan.layout.offload);
  return [
    fits && notice("good", t("It fits."), needs),
    isSlow && notice("warn", t("It fits only in a slow way."), message(result.costs.join("\n"))),
    fits === false && notice("bad", t("There is not enough memory."), explained(result.cause)),
    fits === false && remedies(result.remedies, settings, apply),
    fits === false &&
      queue &&
      h(
        ".row",
        button(t("Wait for the other jobs, then try"), queue),
        h("small", t("They are using some of the memory now.")),
      ),
    figures([
      [t("Peak memory"), size(result.peak_bytes), plan.device === "cpu" ? t("on the CPU") : t("on the GPU")],
      fits !== false &&
        result.estimated_seconds != null && [
          t("Training time"),
          duration(result.estimated_seconds),
          t("estimated, for {0} steps", count(result.steps)),
        ],
      [t("Disk space"), size(result.disk_bytes), t("besides the model's {0}", size(result.model_bytes))],
      [t("Trained parameters"), count(result.trainable_parameters)],
    ]),
    chart(result),
    warnings(log),
    result.notes.map((note) => notice("plain", null, message(note))),
    fold(
      t("How it will be computed"),
      h(
        "ul",
        h("li", plan.summary.split(", ").map(message).join(" · ")),
        [result.margin, result.time_basis, ...result.costs].filter(Boolean).map((line) => h("li", message(line))),
      ),
    ),
  ];
}

function chart({ phases, usable_bytes: usable, peak_bytes: peak }) {
  const rows = Object.keys(phases).map((name) => named("phases", name));
  const names = Object.keys(phases.train).filter((name) => name !== "peak_bytes");
  const parts = names.map((name) => [named("memory", name), Object.values(phases).map((phase) => phase[name])]);
  // Beside a far larger limit, the parts would be too thin to tell apart.
  if (!usable || usable > 4 * peak) return memoryChart(rows, parts);
  return memoryChart([...rows, t("Usable")], [...parts, [t("Usable"), [...rows.map(() => 0), usable], "#8b95a555"]]);
}

function remedies(list, settings, apply) {
  const row = ({ flags, peak_bytes: peak }) => {
    const changes = changesOf(flags, settings);
    const labels = Object.keys(changes).map((name) => describeOption("train", settings.fields.get(name)).label);
    const action = labels.length > 0 && button(t("Apply"), () => apply(changes), ".small");
    return [[labels.join(" + "), h("small", message(flags))], size(peak), action];
  };
  return (
    list.length > 0 &&
    table(t("Any one of these would fit"), [t("Any one of these would fit"), t("Peak memory"), ""], list.map(row))
  );
}

/** Read a remedy such as "--method lora --quantize int8" or "leaving out --no-recompute". */
function changesOf(flags, settings) {
  const changes = {};
  for (const [, isOff, flag, value] of flags.matchAll(/--(no-)?([a-z-]+)(?: (?!--)([^\s,]+))?/g)) {
    const name = flag.replaceAll("-", "_");
    if (settings.fields.has(name)) changes[name] = flags.startsWith("leaving out") ? undefined : (value ?? !isOff);
  }
  // A higher limit helps only where the user's own is what holds the job back.
  if (!settings.values.memory_limit) delete changes.memory_limit;
  return changes;
}
