// Step 3: the list of runs, from which one is watched or several are compared.

import { get, poll } from "../../lib/api.js";
import { fill, h, link, refill } from "../../lib/dom.js";
import { baseName, count, decimal, moment } from "../../lib/format.js";
import { choiceLabel, t } from "../../lib/i18n.js";
import { badge, button, card, emptyState, heading, table } from "../../parts/widgets.js";
import { comparison } from "./comparison.js";
import { runPage } from "./run.js";

export async function runsScreen(parameters, signal) {
  if (parameters.has("run")) return runPage(parameters.get("run"), signal);
  if (parameters.has("compare")) return comparison(parameters.getAll("compare"), signal);
  const [list, ticked, cells] = [h(".stack"), new Set(), new Map()];
  const compare = button(t("Compare the ticked runs"), () => {
    location.hash = link(
      "runs",
      [...ticked].map((name) => ["compare", name]),
    );
  });
  compare.disabled = true;

  function row({ name, model, method, created, has_begun: hasBegun }) {
    const onchange = ({ target }) => {
      ticked[target.checked ? "add" : "delete"](name);
      compare.disabled = ticked.size < 2;
    };
    const box = h("input", {
      type: "checkbox",
      "aria-label": t("Compare {0}", name),
      checked: ticked.has(name),
      disabled: !hasBegun,
      onchange,
    });
    cells.set(name, [h("span"), h("span"), h("span"), h("span")]);
    const title = h(".run-name", h("a", { href: link("runs", { run: name }) }, name), h("small", moment(created)));
    return [box, title, ...cells.get(name), [baseName(model), h("small", method && choiceLabel("method", method))]];
  }

  async function look() {
    const runs = await get("runs");
    refill(
      list,
      runs.map((run) => [run.name, run.has_begun]),
      () => {
        if (!runs.length)
          return emptyState(
            t("No run yet. Those started from a terminal in this folder appear here too."),
            t("Choose a file"),
            "data",
          );
        const headings = ["", t("Run"), t("State"), t("Step"), t("Loss"), t("Evaluation loss"), t("Model")];
        return card(
          null,
          table(t("Runs"), headings, runs.map(row)),
          h(".row", compare, h("a.button", { href: link("plan") }, t("New run"))),
        );
      },
    );
    for (const run of runs) {
      const values = [
        badge(run.state),
        `${count(run.step)} / ${count(run.total_steps)}`,
        decimal(run.loss),
        decimal(run.eval_loss),
      ];
      cells.get(run.name).forEach((cell, at) => fill(cell, values[at]));
    }
  }

  await look();
  poll(signal, look, 2000);
  return [heading(t("Runs"), t("Training goes on when you close this page.")), list];
}
