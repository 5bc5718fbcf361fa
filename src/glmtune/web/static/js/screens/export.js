// Step 5: write a run's result as a model of its own, merged or as GGUF.

import { h } from "../lib/dom.js";
import { t } from "../lib/i18n.js";
import { Settings } from "../lib/settings.js";
import { Form } from "../parts/form.js";
import { downloads } from "../parts/job-view.js";
import { runJob } from "../parts/run-job.js";
import { runPicker } from "../parts/run-picker.js";
import { card, copyable, fold, heading, notice } from "../parts/widgets.js";

export async function exportScreen(parameters, signal) {
  const title = heading(
    t("Export"),
    t("Make a model that other programs can run. glmtune reads it back, and checks it against the trained one."),
  );
  const picked = await runPicker("export", parameters);
  if (!picked.run) return [title, picked.element];
  const folderFor = (format) => `${picked.run.name}/${format === "gguf" ? "gguf" : "merged"}`;
  const settings = new Settings("export", `export:${picked.run.name}`, { output: folderFor() });
  const form = new Form(settings);
  const fields = form.fields(["format", "gguf_type", "output"]);

  function followFormat() {
    const [format, output] = [settings.get("format"), settings.get("output")];
    fields.querySelector("[data-option=gguf_type]")?.toggleAttribute("hidden", format !== "gguf");
    if (output === folderFor(format === "gguf" ? "safetensors" : "gguf")) settings.set({ output: folderFor(format) });
    if (format !== "gguf" && settings.values.gguf_type) settings.set({ gguf_type: undefined });
  }
  settings.addEventListener("change", followFormat);
  followFormat();
  return [
    title,
    picked.element,
    card(null, fields, runJob({ signal, picked, form, verb: t("Export"), label: t("Exporting"), render: exported })),
  ];
}

function exported(job) {
  const isGguf = job.options.format === "gguf";
  const needed = job.files.filter(({ name }) => !isGguf || /\.gguf$|^Modelfile$/.test(name));
  const files = h(".row", downloads({ id: job.id, files: needed }, isGguf ? "" : ".small"));
  return [
    notice("good", t("Exported and checked."), t("Saved as {0}", job.result.output)),
    isGguf ? files : fold(t("Download its files"), files),
    isGguf && copyable(t("To use it in Ollama, run this in that folder"), "ollama create my-model -f Modelfile"),
  ];
}
