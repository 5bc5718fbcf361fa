// Step 1: choose a file and its columns, and see it as the model will.

import { post, refusalsOf } from "../../lib/api.js";
import { fill, h, link } from "../../lib/dom.js";
import { message, t } from "../../lib/i18n.js";
import { draft, SUGGESTED_MODELS } from "../../lib/settings.js";
import { filePicker } from "../../parts/file-picker.js";
import { Form } from "../../parts/form.js";
import { JobView } from "../../parts/job-view.js";
import { preview } from "../../parts/preview.js";
import { button, card, heading, notice, table, waiting } from "../../parts/widgets.js";
import { inspection } from "./inspection.js";

const PROMPT_COLUMNS = ["prompt_column", "response_column", "chosen_column", "rejected_column", "label_column"];
const HOW_TO_READ = ["data", "task", "encoding", "sheet", "text_unit"];
// Changing these keeps the last check. Nothing is held out from it, so that every record is looked at.
const NOT_CHECKED = [
  "output",
  "overwrite",
  "method",
  "epochs",
  "learning_rate",
  "memory_limit",
  "eval_fraction",
  "eval_size",
];
const isColumn = (name) => name.endsWith("_column");

export async function dataScreen(_, signal) {
  const settings = draft();
  const form = new Form(settings);
  const columnNames = [...settings.fields.keys()].filter(isColumn);
  const [rows, hint, mainColumns] = [h(".stack"), h(".stack"), h(".stack")];
  let [found, readWith] = [];

  const picker = filePicker(settings, (path) => {
    const ofTheLastFile = [...columnNames, "sheet", "encoding", "skip_bad_records"].map((name) => [name, undefined]);
    readWith = undefined; // The same name may be a new upload.
    settings.set({ ...Object.fromEntries(ofTheLastFile), data: path ? [path] : undefined });
  });

  async function readTable() {
    const options = Object.fromEntries(
      Object.entries(settings.options()).filter(([name]) => HOW_TO_READ.includes(name)),
    );
    const key = JSON.stringify(options);
    if (key === readWith) return;
    [readWith, found] = [key, undefined];
    fill(rows, options.data && waiting(t("Reading the file…")));
    const read = options.data && (await post("table", {}, options).catch((error) => error));
    if (key !== readWith) return;
    found = read?.columns?.length ? read : undefined;
    const columns = found?.columns;
    fill(rows);
    const names = settings.applies(settings.fields.get("prompt_column")) ? PROMPT_COLUMNS : ["text_column"];
    fill(mainColumns, form.fields(names, Object.fromEntries(names.map((name) => [name, { columns }]))));
    form.refuse(read instanceof Error ? refusalsOf(read).map((each) => ({ ...each, option: "data" })) : [], false);
    showTable();
  }

  function showTable() {
    const options = settings.options();
    const roles = {
      prompt_column: t("question"),
      response_column: t("answer"),
      chosen_column: t("better"),
      rejected_column: t("worse"),
    };
    const marks = (column) => Object.keys(roles).filter((name) => [options[name]].flat().includes(column));
    const headings = found?.columns.map((column) => [
      column,
      marks(column).map((name) => h("span.badge", roles[name])),
    ]);
    if (found) {
      const more = found.more_columns > 0 && t("{0} more columns are not shown.", found.more_columns);
      fill(
        rows,
        table(t("The first rows"), headings, found.rows),
        h("small", [...found.notes.map(message), more].filter(Boolean).join(" ")),
      );
    }
    const isNamed = Object.keys(options).some(isColumn);
    const automatic = found?.known.length
      ? notice(
          "good",
          null,
          t("These columns are recognised, so there is nothing to choose: {0}", found.known.join(", ")),
        )
      : notice("plain", null, t("Say which column the model reads, and which it should learn to write."));
    fill(hint, found && !isNamed && automatic);
    for (const each of later) each.hidden = !options.data;
  }

  const view = new JobView(signal, form, t("Checking the data"), (job) => inspection(job, settings));
  const inspect = preview("inspect", view, settings, () => {
    const bearing = Object.entries(settings.options()).filter(([name]) => !NOT_CHECKED.includes(name));
    // Bad records are listed here whether or not training may skip them.
    return { skip_bad_records: true, limit: "3", ...Object.fromEntries(bearing) };
  });

  const first = card(t("Your file"), form.adopt("data", picker), rows);
  const main = [
    form.fields(["task", "max_length"]),
    hint,
    mainColumns,
    form.fields(["system"], { system: { isLong: true } }),
  ];
  const model = form.fields(["model", "hub", "teacher", "reward"], { model: { suggestions: SUGGESTED_MODELS } });
  const isAboutData = ({ name, group }) =>
    ["data files", "task"].includes(group) && ![...PROMPT_COLUMNS, "text_column"].includes(name);
  const later = [
    card(t("What to learn"), main, form.rest(isAboutData)),
    card(
      t("What the model will see"),
      model,
      form.errors,
      h(".row", button(t("Check the data"), inspect, ".primary")),
      view.element,
    ),
    h(".row", h("a.button", { href: link("plan") }, t("Next: model and plan"), " →")),
  ];
  settings.addEventListener("change", () => {
    readTable();
    showTable();
  });
  readTable();
  showTable();
  return [
    heading(t("Data"), t("Give the model examples: each is a question, with the answer that you want.")),
    first,
    later,
  ];
}
