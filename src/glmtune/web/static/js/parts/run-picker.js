// Choose a run that has a result, and which of its weights to use.

import { get } from "../lib/api.js";
import { h, link } from "../lib/dom.js";
import { t } from "../lib/i18n.js";
import { memory } from "../lib/settings.js";
import { card, emptyState } from "./widgets.js";

/**
 * Returns the `element`, and if any run has a result, the `run`, its chosen `weights`, and the `options` that load them.
 * The choice is part of the address, so choosing another shows the screen anew.
 */
export async function runPicker(screen, parameters) {
  const runs = (await get("runs")).filter((run) => run.results.length);
  if (!runs.length) return { element: emptyState(t("There is no trained model yet."), t("See the runs"), "runs") };
  const run = runs.find(({ name }) => name === (parameters.get("run") ?? memory.get("run"))) ?? runs[0];
  const weights = run.results.find(({ name }) => name === parameters.get("weights")) ?? run.results[0];
  memory.set("run", run.name);

  function menu(key, label, chosen, listed) {
    const onchange = ({ target }) => {
      location.hash = link(screen, { ...Object.fromEntries(parameters), run: run.name, [key]: target.value });
    };
    const options = listed.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
    const id = `${key}-picker`;
    return h(".field", h("label", { for: id }, label), h("select", { id, onchange }, options));
  }

  const titles = { final: t("After the last step"), best: t("With the lowest evaluation loss") };
  const title = (name) => titles[name] ?? t("Checkpoint at step {0}", Number(name.replace(/\D/g, "")));
  const fields = h(
    ".columns",
    menu(
      "run",
      t("Run"),
      run.name,
      runs.map(({ name }) => [name, name]),
    ),
    menu(
      "weights",
      t("Weights"),
      weights.name,
      run.results.map(({ name }) => [name, title(name)]),
    ),
  );
  const options = weights.name === "final" ? {} : { [weights.option]: weights.path };
  return { element: card(null, fields), run, weights, options };
}
