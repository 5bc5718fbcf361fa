// Step 4: use a run's result in a chat, score it on a file, or label a table with it.

import { h, link } from "../../lib/dom.js";
import { t } from "../../lib/i18n.js";
import { runPicker } from "../../parts/run-picker.js";
import { heading } from "../../parts/widgets.js";
import { chatTab } from "./chat.js";
import { labelTab } from "./label.js";
import { scoreTab } from "./score.js";

export async function tryScreen(parameters, signal) {
  const title = heading(t("Try it"), t("See what the model has learnt, and put it to work."));
  const picked = await runPicker("try", parameters);
  if (!picked.run) return [title, picked.element];
  const tabs = new Map([
    ["chat", [t("Chat"), chatTab]],
    ["score", [t("Score a file"), scoreTab]],
    ["label", [t("Label a table"), labelTab]],
  ]);
  const chosen = tabs.has(parameters.get("tab")) ? parameters.get("tab") : "chat";
  const links = [...tabs].map(([tab, [label]]) => {
    const href = link("try", { run: picked.run.name, weights: picked.weights.name, tab });
    return h("a", { id: `${tab}-tab`, href, "aria-current": tab === chosen && "page" }, label);
  });
  return [
    title,
    picked.element,
    h("nav.tabs", { "aria-label": t("Try it") }, links),
    tabs.get(chosen)[1](picked, signal),
  ];
}
