// The result of `inspect`: counts, lengths, examples with their targets, and the records that need a look.

import { lengthChart } from "../../lib/charts.js";
import { fill, h } from "../../lib/dom.js";
import { count } from "../../lib/format.js";
import { message, t } from "../../lib/i18n.js";
import { warnings } from "../../parts/job-view.js";
import { badge, button, figures, fold, notice } from "../../parts/widgets.js";

export function inspection({ result, log }, settings) {
  const { records } = result;
  return [
    figures([
      [t("Usable examples"), count(result.examples)],
      result.eval_examples > 0 && [t("For evaluation"), count(result.eval_examples)],
      [t("Bad or skipped"), count(result.skipped)],
      [t("Cut short"), count(result.truncated)],
      [t("Repeated"), count(result.duplicates)],
    ]),
    records.bad_count > 0 && badRecords(records, settings),
    listed(t("Skipped records"), records.skipped, result.skipped - records.bad_count),
    listed(t("Records that are cut to the maximum length"), records.truncated, result.truncated),
    listed(t("Records that repeat an earlier one"), records.duplicates, result.duplicates),
    result.overlap > 0 &&
      notice(
        "warn",
        null,
        t("{0} evaluation records are also trained on, so the evaluation will look better than it is.", result.overlap),
      ),
    warnings(log.filter((line) => !line.startsWith("Warning: Skipped"))),
    h(
      ".columns",
      h(".stack.tight", h("h3", t("Examples")), h("small", legend(result.rows)), result.rows.map(example)),
      h(
        ".stack.tight",
        lengthChart(result.length_histogram),
        h(
          "small",
          t(
            "Half have at most {0} tokens, and the longest has {1}. A token is a word or a piece of one.",
            count(result.length_median),
            count(result.length_max),
          ),
        ),
      ),
    ),
  ];
}

function legend([first]) {
  if (first.reply) return t("The model learns to prefer the good replies. Only the highlighted text is judged.");
  if (first.spans.some((span) => span.target))
    return t("The model learns to write the highlighted text. It only reads the rest.");
  return t("The model writes its own replies to these, and learns from their rewards.");
}

function example({ record, reply, spans }) {
  const text = spans.map((span) => (span.target ? h("mark", span.text) : span.text));
  return [h(".row", h("small", record), reply && badge(reply)), h("pre.text.example", { tabindex: 0 }, text)];
}

function lines(places, total) {
  return h(
    "ul",
    places.map((place) => h("li", message(place))),
    total > places.length && h("li", t("and {0} more", count(total - places.length))),
  );
}

const listed = (title, places, total) => places.length > 0 && fold(`${title} (${count(total)})`, lines(places, total));

function badRecords({ bad, bad_count: total }, settings) {
  const choice = h(".row");
  const show = () => {
    const skip = button(t("Train without them"), () => (settings.set({ skip_bad_records: true }), show()), ".small");
    fill(
      choice,
      settings.get("skip_bad_records")
        ? t("Training will leave them out.")
        : [skip, t("Or mend the file, and upload it again.")],
    );
  };
  show();
  return notice(
    "warn",
    t("Records that cannot be used: {0}", count(total)),
    h(
      ".stack.tight",
      lines(bad.slice(0, 5), Math.min(total, 5)),
      total > 5 && fold(t("All of them"), lines(bad, total)),
      choice,
    ),
  );
}
