// One option's control, chosen from its definition, with its label, its help and a place for a refusal.

import { fill, h, newId } from "../lib/dom.js";
import { choiceLabel, describeOption, t } from "../lib/i18n.js";
import { refusalNotices } from "./widgets.js";

/** `extra` may have `columns` to choose among, `suggestions` for a text, and `isLong` for a text of several lines. */
export function makeField(settings, definition, extra = {}) {
  const { name } = definition;
  const { label, help } = describeOption(settings.command, definition);
  const field = { definition };
  const control = controlFor(definition, extra, (value) => settings.set({ [name]: value }, field));
  const [id, helpId, errorId, labelId] = [newId(), newId(), newId(), newId()];
  const { input } = control;
  for (const pair of Object.entries({
    id,
    name,
    "aria-describedby": `${errorId} ${helpId}`,
    "aria-labelledby": labelId,
  })) {
    input.setAttribute(...pair);
  }
  const isCheckbox = input.type === "checkbox";
  const flag = extra.showsFlag && h("code", `--${name.replaceAll("_", "-")}`);
  const title = h(".heading", isCheckbox && input, h("label", { for: id, id: labelId }, label), flag);
  const errors = h(".stack.tight", { id: errorId });
  const parts = [title, !isCheckbox && input, control.list, errors, h("small", { id: helpId }, help)];
  return Object.assign(field, {
    element: h(extra.isLong ? ".field.wide" : ".field", { "data-option": name }, parts),
    show: () => control.show(settings.values[name]),
    refuse(refusals) {
      fill(errors, refusalNotices(refusals, settings.command));
      input.ariaInvalid = refusals.length ? "true" : null;
    },
  });
}

function controlFor(definition, extra, change) {
  const { name, type, choices, many, default: fallback } = definition;
  if (extra.columns?.length) {
    const listed = extra.columns.map((column) => [column, column]);
    return many ? checkboxes(extra.columns, change) : menu([["", t("Automatic")], ...listed], change);
  }
  if (type === "switch" && fallback !== null) return checkbox(fallback, change);
  if (type === "switch") {
    const listed = [
      ["", t("Automatic")],
      ["true", t("On")],
      ["false", t("Off")],
    ];
    return menu(listed, (value) => change(value ? value === "true" : undefined));
  }
  if (choices.length && !many) {
    const listed = choices.map((value) => [value === fallback ? "" : value, choiceLabel(name, value)]);
    return menu(fallback === null ? [["", t("Default")], ...listed] : listed, change);
  }
  return many ? lines(change) : text(definition, extra, change);
}

function checkbox(fallback, change) {
  const input = h("input", {
    type: "checkbox",
    onchange: () => change(input.checked === fallback ? undefined : input.checked),
  });
  return { input, show: (value) => (input.checked = value ?? fallback) };
}

/** Several of `names`, in the order in which they were ticked. */
function checkboxes(names, change) {
  let chosen = [];
  const toggle = ({ target }) => {
    chosen = target.checked ? [...chosen, target.value] : chosen.filter((each) => each !== target.value);
    change(chosen);
  };
  const input = h(".chips", { role: "group", onchange: toggle });
  const show = (value = []) => {
    chosen = value;
    const box = (name) =>
      h("label", h("input", { type: "checkbox", value: name, checked: value.includes(name) }), name);
    fill(input, [...new Set([...names, ...value])].map(box));
  };
  return { input, show };
}

/** A choice among `listed`, each a [value, label]. A stored value that is not among them is shown too. */
function menu(listed, change) {
  const input = h("select", { onchange: () => change(input.value) });
  const show = (stored = "") => {
    const value = String(stored);
    const all = listed.some(([each]) => each === value) ? listed : [...listed, [value, value]];
    fill(
      input,
      all.map(([each, label]) => h("option", { value: each, selected: each === value }, label)),
    );
  };
  return { input, show };
}

function lines(change) {
  const read = () =>
    input.value
      .split("\n")
      .map((line) => line.trim())
      .filter(Boolean);
  const input = h("textarea", {
    rows: 1,
    spellcheck: "false",
    placeholder: t("One on each line"),
    oninput: () => change(read()),
  });
  return { input, show: (value = []) => (input.value = value.join("\n")) };
}

function text({ type, default: fallback }, { suggestions, isLong }, change) {
  const list =
    suggestions &&
    h(
      "datalist",
      { id: newId() },
      suggestions.map((value) => h("option", { value })),
    );
  // NFKC turns the full-width digits of a Chinese keyboard into plain ones.
  const read = () => (type === "number" ? input.value.normalize("NFKC").replace("。", ".").trim() : input.value);
  const input = h(isLong ? "textarea" : "input", {
    rows: isLong && 2,
    list: list?.id,
    inputmode: type === "number" && "decimal",
    placeholder: fallback,
    spellcheck: "false",
    autocomplete: "off",
    oninput: () => change(read()),
  });
  return { input, list, show: (value = "") => (input.value = value) };
}
