// A command's form: a few chosen fields in view, and all the others folded away in the groups of `--help`.

import { fill, h } from "../lib/dom.js";
import { named, t } from "../lib/i18n.js";
import { makeField } from "./field.js";
import { fold, refusalNotices } from "./widgets.js";

export class Form {
  #fields = new Map();
  #groups = [];
  /** Shows the refusals that belong to no field on this screen. */
  errors = h(".stack.tight");

  constructor(settings) {
    this.settings = settings;
    settings.addEventListener("change", ({ detail: source }) => this.#update(source));
  }

  /** The fields of `names`. `extras` has, by name, what `makeField` takes besides. */
  fields(names, extras = {}) {
    const known = names.filter((name) => this.settings.fields.has(name));
    return h(
      ".fields",
      known.map((name) => this.#add(name, extras[name])),
    );
  }

  /** A fold with every option that is not on the screen yet, and that `wanted` accepts. */
  rest(wanted = () => true, extras = {}) {
    const left = [...this.settings.fields.values()].filter((each) => !this.#fields.has(each.name) && wanted(each));
    const groups = [...Map.groupBy(left, (each) => each.group)].map(([group, definitions]) => {
      const fields = definitions.map(({ name }) => this.#add(name, { showsFlag: true, ...extras[name] }));
      const [changed, names] = [h("span.badge"), definitions.map((each) => each.name)];
      const element = h("details.group", h("summary", named("groups", group), " ", changed), h(".fields", fields));
      this.#groups.push({ element, changed, names });
      return element;
    });
    this.#updateGroups();
    return fold(t("More settings"), h(".stack.tight", groups));
  }

  /** Let another control, which has `element` and `refuse`, stand for an option. */
  adopt(name, control) {
    this.#fields.set(name, control);
    return control.element;
  }

  /** Show each refusal beside its field. With `reveal`, open its fold and go to the first. */
  refuse(refusals, reveal = true) {
    const placed = [...this.#fields].filter(([, field]) => field.element.isConnected && !field.element.hidden);
    for (const [name, field] of placed) {
      const own = refusals.filter((each) => each.option === name);
      field.refuse(own);
      for (let parent = field.element; own.length && parent; parent = parent.parentElement) {
        if (parent.tagName === "DETAILS") parent.open = true;
      }
    }
    const others = refusals.filter((each) => !placed.some(([name]) => name === each.option));
    fill(this.errors, refusalNotices(others, this.settings.command));
    const first = reveal && refusals.length > 0 && document.querySelector("main [role=alert]");
    if (!first) return;
    first.closest("[data-option]")?.querySelector(":is(input, select, textarea):not([hidden])")?.focus();
    first.scrollIntoView({ block: "center" });
  }

  #add(name, extra) {
    const field = makeField(this.settings, this.settings.fields.get(name), extra);
    this.#fields.set(name, field);
    field.show();
    field.element.hidden = !this.settings.applies(field.definition);
    return field.element;
  }

  #update(source) {
    source?.refuse([]);
    for (const field of this.#fields.values()) {
      if (field !== source) field.show?.();
      if (field.definition) field.element.hidden = !this.settings.applies(field.definition);
    }
    this.#updateGroups();
  }

  #updateGroups() {
    const given = this.settings.options();
    for (const { element, changed, names } of this.#groups) {
      const number = names.filter((name) => name in given).length;
      fill(changed, t("{0} set", number)).hidden = !number;
      element.hidden = names.every((name) => this.#fields.get(name).element.hidden);
    }
  }
}
