// Have a run's result answer every row of a table, and download the copy with its answers.

import { post } from "../../lib/api.js";
import { fill, h } from "../../lib/dom.js";
import { count, stem } from "../../lib/format.js";
import { t } from "../../lib/i18n.js";
import { Settings } from "../../lib/settings.js";
import { filePicker } from "../../parts/file-picker.js";
import { Form } from "../../parts/form.js";
import { downloads } from "../../parts/job-view.js";
import { runJob } from "../../parts/run-job.js";
import { card, notice, table } from "../../parts/widgets.js";

export function labelTab(picked, signal) {
  const { name } = picked.run;
  const hasLabels = picked.weights.labels.length > 0;
  const settings = new Settings("predict", `predict:${name}`, hasLabels ? { trained_labels: true } : {});
  const form = new Form(settings);
  const picker = filePicker(settings, (path) => {
    settings.set({ data: path ? [path] : undefined, output: path && `${name}/${stem(path)}-labelled.xlsx` });
  });
  return card(
    null,
    h(
      "p.quiet",
      t("The table needs only the question's column. You get a copy of it, with the model's answers in a new column."),
    ),
    form.adopt("data", picker),
    form.fields(hasLabels ? ["output", "trained_labels"] : ["output"]),
    runJob({ signal, picked, form, verb: t("Label"), label: t("Labelling"), render: labelled }),
  );
}

function labelled(job) {
  const { examples, failed, output } = job.result;
  const rows = h(".stack");
  // The preview is a convenience: the file may have been moved since.
  post("table", {}, { data: [output] }).then(
    (found) => fill(rows, table(t("The first rows"), found.columns, found.rows)),
    () => {},
  );
  return [
    notice("good", t("Rows answered: {0}", count(examples - failed)), t("Saved as {0}", output)),
    rows,
    h(".row", downloads(job, ".primary")),
  ];
}
