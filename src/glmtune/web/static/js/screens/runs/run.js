// One run, kept up to date: its state, figures, curves and sample replies, and what can be done with it.

import { address, get, poll, post, refusalsOf } from "../../lib/api.js";
import { curveChart } from "../../lib/charts.js";
import { fill, h, link, refill } from "../../lib/dom.js";
import { explained, nearby } from "../../lib/explained.js";
import { count, decimal, duration, size } from "../../lib/format.js";
import { choiceLabel, message, named, t } from "../../lib/i18n.js";
import { memory } from "../../lib/settings.js";
import { isActive, progressView, warnings, withConsent } from "../../parts/job-view.js";
import {
  badge,
  button,
  card,
  copyable,
  figures,
  fold,
  heading,
  notice,
  refusalNotices,
  table,
  textBlock,
} from "../../parts/widgets.js";

// GRPO's loss says nothing of its progress.
const mainCurves = (task) => (task === "grpo" ? ["reward", "reply_length"] : ["loss", "accuracy"]);

export async function runPage(name, signal) {
  const [state, about, actions, errors, notices, numbers, samples, command] = Array.from({ length: 8 }, () =>
    h(".stack"),
  );
  const [progress, log] = [progressView(t("Getting ready")), textBlock()];
  const [charts, otherCharts, drawn] = [h(".columns"), h(".columns"), new Map()];
  const hint = h(
    "small",
    t(
      "The loss is how far the model is from your answers: lower is better. If the evaluation loss turns upwards, it has begun to memorise.",
    ),
  );
  const curvesCard = card(null, charts, hint, fold(t("More curves"), otherCharts));

  const act = (label, action, style) => {
    const attempt = () =>
      action().then(
        () => fill(errors),
        (error) => fill(errors, refusalNotices(refusalsOf(error))),
      );
    return button(
      label,
      () =>
        attempt()
          .then(look)
          .catch(() => {}),
      style,
    );
  };

  function drawCurves({ curves, task, total_steps: total }) {
    curvesCard.hidden = !curves.loss;
    hint.hidden = task === "grpo";
    for (const metric of new Set(Object.keys(curves).map((each) => each.replace(/^eval_/, "")))) {
      if (!drawn.has(metric)) {
        drawn.set(metric, curveChart(named("metrics", metric)));
        (mainCurves(task).includes(metric) ? charts : otherCharts).append(drawn.get(metric));
      }
      const both = [
        [t("Training"), curves[metric]],
        [t("Evaluation"), curves[`eval_${metric}`]],
      ];
      drawn.get(metric).show(
        both.filter(([, points]) => points),
        total,
      );
    }
  }

  let curvesShown;
  async function look() {
    const run = await get("run", { run: name });
    const lines = run.training?.log ?? [];
    refill(state, run.state, () => h("span", { role: "status" }, badge(run.state)));
    refill(about, [run.model, run.method], () => h("p.quiet", aboutText(run)));
    refill(actions, [run.state, run.has_begun, run.has_report, run.results.length > 0], () =>
      h(".row", actionsOf(run, act)),
    );
    refill(notices, [run.state, run.refusals, run.findings, lines.filter((line) => line.startsWith("Warning"))], () =>
      noticesOf(run, lines),
    );
    refill(samples, [run.samples, run.groups, run.expects_samples, isActive(run)], () => sampleReplies(run));
    refill(
      command,
      run.training?.command_line,
      () =>
        run.training &&
        card(null, copyable(t("As a command"), run.training.command_line), fold(t("Messages from glmtune"), log)),
    );
    refill(log, lines, () => lines.join("\n"));
    fill(numbers, run.has_begun && figuresOf(run));
    showProgress(progress, run);
    if (curvesShown !== (curvesShown = JSON.stringify(run.curves))) drawCurves(run);
  }

  await look();
  poll(signal, look).catch((error) => fill(errors, refusalNotices(refusalsOf(error))));
  return [
    h("a", { href: link("runs") }, "← ", t("All runs")),
    h(".stack.tight", h(".row", heading(name), state), about),
    card(null, progress, numbers, notices, errors, actions),
    curvesCard,
    samples,
    command,
  ];
}

const aboutText = ({ model, task, method }) =>
  [nearby(model), choiceLabel("task", task ?? "sft"), choiceLabel("method", method ?? "lora")].join(" · ");

function showProgress(view, run) {
  view.hidden = !isActive(run);
  const steps = run.is_training &&
    run.seconds_left !== null && { done: run.step, total: run.total_steps, seconds_left: run.seconds_left };
  const label = !steps
    ? t("Getting ready")
    : run.step < run.total_steps
      ? t("Training now")
      : t("Saving, and writing sample replies");
  const progress = steps ? run.step < run.total_steps && steps : run.training?.progress;
  view.show({ created: run.created, log: [], ...run.training, state: run.state, progress }, label);
}

function figuresOf(run) {
  const rewards = [
    [named("metrics", "reward"), decimal(run.reward)],
    [t("{0}, in evaluation", named("metrics", "reward")), decimal(run.eval_reward)],
  ];
  return figures([
    [t("Step"), `${count(run.step)} / ${count(run.total_steps)}`],
    ...(run.task === "grpo"
      ? rewards
      : [
          [t("Loss"), decimal(run.loss)],
          [t("Evaluation loss"), decimal(run.eval_loss)],
        ]),
    [
      t("Peak memory"),
      size(run.peak_bytes || null),
      run.predicted_peak_bytes && t("predicted {0}", size(run.predicted_peak_bytes)),
    ],
    run.state === "finished"
      ? [t("Training time"), duration(run.train_seconds)]
      : [t("Time left"), duration(run.seconds_left)],
  ]);
}

function actionsOf(run, act) {
  const query = { run: run.name };
  const resume = () => withConsent((agrees) => post("run/resume", { ...query, allows_code: agrees }));
  const stopLabels = { waiting: t("Cancel"), running: t("Stop and save"), stopping: t("Stop at once") };
  const canResume = !isActive(run) && run.state !== "finished";
  const reuse = async () => {
    const { output, overwrite, ...options } = run.options;
    memory.set("draft", run.has_begun ? options : { ...options, output });
    location.hash = link("plan");
  };
  const discard = () => post("run/discard", query).then(() => (location.hash = link("runs")));
  return [
    isActive(run) && act(stopLabels[run.state], () => post("run/stop", query)),
    canResume && act(run.has_begun ? t("Resume") : t("Try again"), resume, ".primary"),
    run.results.length > 0 &&
      h(run.state === "finished" ? "a.button.primary" : "a.button", { href: link("try", query) }, t("Try it")),
    run.state === "finished" && h("a.button", { href: link("export", query) }, t("Export")),
    run.options && !isActive(run) && act(t("Change the settings"), reuse),
    canResume && !run.has_begun && act(t("Remove"), discard),
    run.has_report && h("a", { href: address("report", query), target: "_blank" }, t("Full report")),
  ];
}

function noticesOf(run, log) {
  const killed = t(
    "Something outside glmtune ended it, such as a restart or a lack of memory. Resume goes on from the last checkpoint.",
  );
  return [
    run.state === "killed" && notice("bad", t("The run was interrupted."), killed),
    refusalNotices(run.refusals),
    run.findings.map(({ title, evidence, remedy }) =>
      notice("warn", message(title), explained(`${evidence}\n${remedy}`)),
    ),
    warnings(log),
  ];
}

// A reply that is cut off may end in half a character.
const shown = ({ text, stopped }) => (stopped ? text : `${text.replace(/\uFFFD+$/, "")}…`);

function sampleReplies(run) {
  if (run.groups.length) {
    const rows = run.groups.flatMap(({ prompt, replies }) =>
      replies.map((each, at) => [!at && prompt, shown(each), decimal(each.reward)]),
    );
    return card(
      t("Sample replies"),
      table(
        t("Sample replies"),
        [t("Question"), t("At step {0}", count(run.groups[0].step)), named("metrics", "reward")],
        rows,
      ),
    );
  }
  const { samples, step } = run.samples;
  if (!samples?.length)
    return (
      isActive(run) &&
      run.expects_samples &&
      card(
        t("Sample replies"),
        h("p.quiet", t("They are written every 1,000 steps and at the end, unless that would be slow.")),
      )
    );
  const reply = (each) => each && shown(each);
  const rows = samples.map((each) => [each.prompt, each.reference, reply(each.before), reply(each.after)]);
  return card(
    t("Sample replies"),
    table(
      t("Sample replies"),
      [t("Question"), t("Your answer"), t("Before training"), t("After step {0}", count(step))],
      rows,
    ),
  );
}
