// Small pieces that every screen uses.

import { fill, h, link } from "../lib/dom.js";
import { explained } from "../lib/explained.js";
import { named, t } from "../lib/i18n.js";

export const heading = (title, lead) => h(".stack.tight", h("h1", { tabindex: -1 }, title), lead && h("p.quiet", lead));
export const card = (title, ...content) => h("section.card.stack", title && h("h2", title), content);
export const fold = (title, ...content) => h("details", h("summary", title), h(".stack", content));
export const badge = (state) => h(`span.badge.${state}`, named("states", state));
export const waiting = (text) => h(".stack.tight", h("progress", { "aria-label": text }), h("small", text));

/** A coloured note. `tone` is "plain", "good", "warn" or "bad". */
export const notice = (tone, title, ...text) => h(`.notice.${tone}`, title && h("strong", title), text);

/** Errors, each with its cause in bold and its remedy below. `command` is whose options they name. */
export function refusalNotices(refusals, command) {
  return refusals.map((refusal) => {
    const [cause, ...rest] = explained(refusal.message, command).split("\n");
    const element = notice("bad", cause, rest.join("\n"));
    element.setAttribute("role", "alert");
    return element;
  });
}

/** A button that ignores presses while its `action` is under way. It is not disabled, which would drop the focus. */
export function button(label, action, style = "") {
  const element = h(`button${style}`, { type: "button" }, label);
  element.addEventListener("click", async () => {
    if (element.ariaDisabled) return;
    element.ariaDisabled = "true";
    try {
      await action(element);
    } finally {
      element.ariaDisabled = null;
    }
  });
  return element;
}

/** Large numbers with their names: a list of [name, value, note]. */
export function figures(list) {
  const one = ([name, value, note]) => h("div", h("dt", name), h("dd", value, note && h("small", note)));
  return h("dl.figures", list.filter(Boolean).map(one));
}

/** A table that scrolls inside its frame, by keyboard too. */
export function table(label, headings, rows) {
  const head = h(
    "thead",
    h(
      "tr",
      headings.map((each) => h("th", { scope: "col" }, each)),
    ),
  );
  const body = h(
    "tbody",
    rows.map((row) =>
      h(
        "tr",
        row.map((cell) => h("td", cell)),
      ),
    ),
  );
  return h(".scroll", { tabindex: 0, role: "region", "aria-label": label }, h("table", head, body));
}

export const textBlock = (...text) => h("pre.text", { tabindex: 0 }, text);

/** Text to paste elsewhere, with a button that copies it. */
export function copyable(title, text) {
  const copy = button(
    t("Copy"),
    () => navigator.clipboard.writeText(text).then(() => fill(copy, t("Copied"))),
    ".small",
  );
  const parts = text.split(/(?<= )(--[a-z-]{1,30})/).map((part, at) => (at % 2 ? h("span.flag", part) : part));
  return h(".stack.tight", h(".row.apart", h("h3", title), copy), textBlock(parts));
}

/** What a screen shows until an earlier step has been done. */
export const emptyState = (text, label, screen) =>
  h("section.card.stack.empty", h("p.quiet", text), h("a.button.primary", { href: link(screen) }, label));
