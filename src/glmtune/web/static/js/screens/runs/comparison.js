// Several runs side by side: the result of `compare`, and their curves together.

import { get } from "../../lib/api.js";
import { curveChart } from "../../lib/charts.js";
import { fill, h, link } from "../../lib/dom.js";
import { nearby } from "../../lib/explained.js";
import { count, decimal, duration, size } from "../../lib/format.js";
import { choiceLabel, describeOption, message, named, t } from "../../lib/i18n.js";
import { setup } from "../../lib/settings.js";
import { JobView } from "../../parts/job-view.js";
import { card, heading, notice, refusalNotices, table } from "../../parts/widgets.js";

const CHARTED = ["loss", "eval_loss", "reward", "accuracy"];
const WRITERS = {
  peak_bytes: size,
  train_seconds: duration,
  tokens_per_second: (value) => count(value && Math.round(value)),
};

const metricName = (name) =>
  name.startsWith("eval_") ? t("{0}, in evaluation", named("metrics", name.slice(5))) : named("metrics", name);

function optionText(name, value) {
  if (typeof value === "boolean") return value ? t("On") : t("Off");
  return (
    [value ?? []]
      .flat()
      .map((each) => choiceLabel(name, nearby(each)))
      .join(", ") || "–"
  );
}

export async function comparison(names, signal) {
  const runs = await Promise.all(names.map((run) => get("run", { run })));
  const steps = Math.max(...runs.map((run) => run.total_steps));
  const charts = CHARTED.filter((metric) => runs.some((run) => run.curves[metric])).map((metric) => {
    return curveChart(metricName(metric)).show(
      runs.map((run) => [run.name, run.curves[metric] ?? []]),
      steps,
    );
  });
  const errors = h(".stack");
  const view = new JobView(
    signal,
    { refuse: (refusals) => fill(errors, refusalNotices(refusals)) },
    t("Comparing"),
    tables,
  );
  view.start({ command: "compare", options: { runs: names } });
  return [
    h("a", { href: link("runs") }, "← ", t("All runs")),
    heading(t("Comparison")),
    card(null, h(".columns", charts)),
    h("section.card.stack.unrolled", errors, view.element),
  ];
}

function tables({ result: { runs, notes } }) {
  const headings = (first) => [
    first,
    ...runs.map(({ name, path }) => h("a", { href: link("runs", { run: path }) }, name)),
  ];
  const label = (name) =>
    describeOption(
      "train",
      setup.forms.train.find((field) => field.name === name),
    ).label;
  const options = Object.keys(runs[0].options).map((name) => [
    label(name),
    ...runs.map((run) => optionText(name, run.options[name])),
  ]);
  const results = Object.keys(runs[0].results).map((name) => [
    metricName(name),
    ...runs.map((run) => (WRITERS[name] ?? decimal)(run.results[name])),
  ]);
  return [
    notes.map((note) => notice("warn", null, message(note))),
    h("h2", t("Settings that differ")),
    options.length
      ? table(t("Settings that differ"), headings(t("Settings")), options)
      : h("p.quiet", t("They have the same settings.")),
    h("h2", t("Results")),
    table(t("Results"), headings(t("Results")), [
      [t("Step"), ...runs.map((run) => `${count(run.steps)} / ${count(run.total_steps)}`)],
      ...results,
    ]),
  ];
}
