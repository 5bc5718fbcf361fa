// Score a run's result on a file with answers, beside the base model, and look through its mistakes.

import { h } from "../../lib/dom.js";
import { nearby } from "../../lib/explained.js";
import { count, decimal, percent } from "../../lib/format.js";
import { named, t } from "../../lib/i18n.js";
import { Settings } from "../../lib/settings.js";
import { filePicker } from "../../parts/file-picker.js";
import { Form } from "../../parts/form.js";
import { downloads } from "../../parts/job-view.js";
import { runJob } from "../../parts/run-job.js";
import { card, figures, fold, notice, table } from "../../parts/widgets.js";

const SHARES = /accuracy|_f1$|_match$|_valid$|repetition/;
const MISTAKES_LISTED = "200";

export function scoreTab(picked, signal) {
  const { name, task } = picked.run;
  const replies = task === "sft" && {
    generate: true,
    predictions: `${name}/scored.xlsx`,
    worst_replies: MISTAKES_LISTED,
  };
  const initial = { ...replies, ...(picked.weights.option === "adapter" && { compare_base: true }) };
  const settings = new Settings("eval", `eval:${name}`, initial);
  const form = new Form(settings);
  const ownData = picked.run.holds_out ? t("The examples held out from training") : t("The training data");
  const picker = filePicker(settings, (path) => settings.set({ data: path ? [path] : undefined }), ownData);
  return card(
    null,
    h("p.quiet", t("Use a file that has the right answers, and that the model was not trained on.")),
    form.adopt("data", picker),
    form.fields(["compare_base"]),
    runJob({ signal, picked, form, verb: t("Score"), label: t("Scoring"), render: (job) => scores(job, ownData) }),
  );
}

function scores(job, ownData) {
  const { result } = job;
  const { base, confusion, worst, kinds = {} } = result;
  const figure = (name, value, before) => {
    const write = SHARES.test(name) ? percent : decimal;
    return [named("metrics", name), write(value), before != null && t("base model: {0}", write(before))];
  };
  const ofKinds = Object.entries(kinds).flatMap(([kind, { metrics }]) =>
    Object.keys(metrics).map((name) => figure(name, metrics[name], base?.kinds[kind].metrics[name])),
  );
  const ofTask = ("reward" in result ? ["reward"] : ["accuracy", "margin", "loss"])
    .filter((name) => name in result)
    .map((name) => figure(name, result[name], base?.[name]));
  return [
    h("h2", t("Scores: {0}", job.options.data?.join(", ") ?? ownData)),
    figures([...ofKinds, ...ofTask, [t("Examples"), count(result.examples)]]),
    confusion && fold(t("Which answers are mixed up"), confusionTable(confusion)),
    worst && mistakes(worst, Number(job.options.worst_replies ?? 5)),
    h(".row", downloads(job)),
  ];
}

function confusionTable({ labels, counts, no_label: others }) {
  const cell = (number, isRight) => (isRight && number ? h("mark", number) : number || h("span.quiet", "·"));
  const rows = labels.map((label, row) => [
    label,
    ...[...counts[row], others[row]].map((number, column) => cell(number, row === column)),
  ]);
  return table(t("Which answers are mixed up"), [t("Yours ↓  The model's →"), ...labels, t("something else")], rows);
}

function mistakes(worst, limit) {
  if (!worst.length) return limit > 0 && notice("good", null, t("No mistakes: every reply matches your answer."));
  const title =
    worst.length < limit
      ? t("Replies that differ from your answer: {0}", worst.length)
      : t("The {0} worst replies", worst.length);
  const rows = worst.map((each) => [[each.prompt, h("small", nearby(each.record))], each.reference, each.prediction]);
  return [h("h3", title), table(title, [t("Question"), t("Your answer"), t("The model's reply")], rows)];
}
