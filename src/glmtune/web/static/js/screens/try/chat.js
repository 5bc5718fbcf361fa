// Ask the base model and the tuned one the same thing, and read their replies side by side as they come.

import { get, poll, post, Refused, refusalsOf, request } from "../../lib/api.js";
import { fill, h } from "../../lib/dom.js";
import { t } from "../../lib/i18n.js";
import { memory, Settings } from "../../lib/settings.js";
import { Form } from "../../parts/form.js";
import { isActive, progressView } from "../../parts/job-view.js";
import { button, card, fold, waiting } from "../../parts/widgets.js";

const SIDES = ["base", "tuned"];

export function chatTab({ run, weights }, signal) {
  const form = new Form(new Settings("chat", "chat"));
  const key = `chat:${weights.path}`;
  const turns = memory.get(key) ?? []; // Each has what was `asked`, and the `base` and `tuned` replies.
  const [dialogue, status] = [h(".stack", { role: "log" }), h(".stack")];
  const input = h("textarea", {
    rows: 1,
    "aria-label": t("Your message"),
    placeholder: t("Ask something, and press Enter"),
  });
  let asking;

  function addTurn(turn) {
    const bubbles = SIDES.map((side) => h(".bubble", { "data-side": side }, turn[side]));
    dialogue.append(h(".bubble.asked", turn.asked), h(".pair", bubbles));
    return bubbles;
  }
  const showTurns = () => (fill(dialogue), turns.forEach(addTurn));

  async function ask() {
    const turn = { asked: input.value.trim() };
    if (!turn.asked) return;
    asking = new AbortController();
    const stopped = AbortSignal.any([signal, asking.signal]);
    form.refuse([]);
    stop.hidden = false;
    fill(status, waiting(t("Loading the model")));
    try {
      const jobs = await load(run.name, weights.path, status, stopped);
      stopped.throwIfAborted();
      input.value = "";
      const bubbles = addTurn(turn);
      const replies = SIDES.map(async (side, at) => {
        const earlier = turns.flatMap((each) => [
          { role: "user", content: each.asked },
          { role: "assistant", content: each[side] },
        ]);
        const body = {
          job: jobs[side],
          side,
          messages: [...earlier, { role: "user", content: turn.asked }],
          options: form.settings.options(),
        };
        turn[side] = await streamReply(body, bubbles[at], stopped);
      });
      await Promise.all(replies);
      turns.push(turn);
      memory.set(key, turns.slice(-50));
    } catch (error) {
      if (!stopped.aborted) form.refuse(refusalsOf(error));
      asking.abort();
      input.value ||= turn.asked; // An unfinished turn is not kept, so it can be asked again.
      showTurns();
    } finally {
      fill(status);
      stop.hidden = true;
    }
  }

  const send = button(t("Send"), ask, ".primary");
  const stop = Object.assign(
    button(t("Stop"), () => asking.abort()),
    { hidden: true },
  );
  const clear = button(
    t("New chat"),
    () => (asking?.abort(), turns.splice(0), memory.set(key, []), showTurns()),
    ".small",
  );
  input.addEventListener("keydown", (event) => {
    // While composing, Enter picks a Chinese character. Safari tells that only by the key code.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    send.click();
  });
  showTurns();
  return card(
    null,
    h(".pair", h("h2", t("Base model")), h("h2", t("Tuned model"))),
    dialogue,
    status,
    form.errors,
    h(".composer", input, stop, send),
    h(".row.apart", h("small", t("The first message loads the model, which takes a while.")), clear),
    fold(t("More settings"), form.fields(["temperature", "max_new_tokens"])),
  );
}

/** Have the server load the models unless it has them, showing the wait in `status`. Returns each side's job. */
async function load(run, weights, status, signal) {
  const jobs = await post("chat/open", { run, weights });
  const progress = progressView(t("Loading the model"));
  for (const id of new Set(Object.values(jobs))) {
    const isReady = async () => {
      if (await get("chat/ready", { job: id })) return true;
      const job = await get("job", { job: id });
      const lost = [{ message: "The model is no longer loaded.\nSend the message again." }];
      if (!isActive(job)) throw new Refused({ refusals: job.refusals.length ? job.refusals : lost });
      fill(status, progress);
      progress.show(job);
      return false;
    };
    await poll(signal, isReady, 500);
  }
  fill(status);
  return jobs;
}

async function streamReply(body, bubble, signal) {
  const [thought, text] = [h("small"), h("span")];
  fill(bubble, thought, text, h("progress", { "aria-label": t("Writing…") })).ariaBusy = "true";
  const reader = (await request("POST", "chat", {}, body, signal)).body
    .pipeThrough(new TextDecoderStream())
    .getReader();
  let [unread, ending] = ["", null];
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unread + part.value).split("\n");
    unread = lines.pop();
    for (const event of lines.map((line) => JSON.parse(line))) {
      if (event.error) throw new Error(event.error);
      thought.append(event.reasoning_content ?? "");
      text.append(event.content ?? "");
      ending ??= event.finish_reason;
    }
  }
  fill(bubble, thought, text, ending === "length" && h("small", t("Cut off at the maximum length."))).ariaBusy = null;
  return text.textContent;
}
