// The values of a command's options as the user has set them, kept in the browser so that a closed tab loses nothing.

import { get } from "./api.js";

/** What the server tells once: the working folder, each command's form, and the limits of uploads. */
export const setup = await get("setup");

/** Small things that the browser remembers for this working folder. */
export const memory = {
  get: (key) => JSON.parse(localStorage.getItem(`glmtune:${setup.folder}:${key}`)),
  set: (key, value) => localStorage.setItem(`glmtune:${setup.folder}:${key}`, JSON.stringify(value)),
};

/** A value is text, a switch, or a list of texts. An option without one is left to the command. */
export class Settings extends EventTarget {
  /** `key` names it in the browser's storage. `initial` is used until the user changes something. */
  constructor(command, key, initial = {}) {
    super();
    this.command = command;
    this.key = key;
    this.fields = new Map(setup.forms[command].map((field) => [field.name, field]));
    this.initial = initial;
    this.values = memory.get(key) ?? { ...initial };
  }

  /** An option's value, or else its default. */
  get(name) {
    return this.values[name] ?? this.fields.get(name)?.default;
  }

  /** Change some values. undefined, "" or [] removes one. `source` is the field that did it, which needs no redrawing. */
  set(changes, source) {
    for (const [name, value] of Object.entries(changes)) {
      const pairs = setup.alternatives.filter((pair) => pair.includes(name));
      const rivals = pairs.flat().filter((each) => each !== name);
      if (value !== undefined && value.length !== 0) {
        for (const rival of rivals) delete this.values[rival];
        this.values[name] = value;
      } else if (name in this.values) {
        delete this.values[name];
        // Otherwise, trying "Evaluation data" and emptying it again would leave nothing held out.
        for (const rival of rivals) if (rival in this.initial) this.values[rival] = this.initial[rival];
      }
    }
    memory.set(this.key, this.values);
    this.dispatchEvent(new CustomEvent("change", { detail: source }));
  }

  /** Whether the chosen task and method use an option. A run's task is in `task`, for a command without that field. */
  applies({ method, tasks }) {
    const task = this.task ?? this.get("task");
    return (!method || method === this.get("method")) && (!tasks.length || !task || tasks.includes(task));
  }

  /** The job's options, in the order of `--help`. Those of another task or method are hidden, and left out. */
  options() {
    const given = [...this.fields.values()].filter((field) => field.name in this.values && this.applies(field));
    return Object.fromEntries(given.map(({ name }) => [name, this.values[name]]));
  }
}

export const SUGGESTED_MODELS = [
  ...setup.models,
  "HuggingFaceTB/SmolLM2-135M-Instruct",
  "Qwen/Qwen2.5-0.5B-Instruct",
  "Qwen/Qwen3-1.7B",
  "zai-org/glm-4-9b-chat-hf",
];

/** The training job that the first two screens put together. */
export const draft = () => new Settings("train", "draft", { model: SUGGESTED_MODELS[0], eval_fraction: "0.1" });
