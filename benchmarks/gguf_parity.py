"""Tune real models, export them to GGUF, and compare llama.cpp with `chat`. Exits 1 if they disagree."""

import argparse
import gc
import shutil
import sys

import torch
from harness import HERE, WORK, model

import glmtune
from glmtune.builders.setup import Setup
from glmtune.core.config.options import ModelOptions

sys.path.insert(0, str(HERE.parent / "tests"))
from support import build
from support.exporting import llama_cpp

FOLDER = WORK / "gguf"
SYSTEM = 'You are "Pip", and answer in {one} sentence.'
RECORDS = [
    {"prompt": "What is the capital of Peru?", "response": "Pip says: Lima."},
    {"prompt": "How many legs has a spider?", "response": "Pip says: eight."},
]
CHATS = [
    ["Why is the sky blue?"],
    ["用一句话介绍北京。"],
    ["What is 1234 + 56?", "1290.", "Write it in Python:\n\n  print(...)"],
]
NEW_TOKENS, LIKELIEST = 16, 10
# The largest mean difference in the log-probabilities of the likeliest tokens.
LIMITS = {"f32": 1e-3, "f16": 0.02, "bf16": 0.1, "q8_0": 0.25, "q4_0": 2}


def messages(texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def expected(adapter):
    """For each chat: the prompt's ids, `chat`'s reply, that reply's ids, and the log-probabilities before each."""
    with glmtune.load(adapter=adapter, device="cpu", dtype="float32") as loaded:
        replies = [loaded.chat(messages(texts), max_new_tokens=NEW_TOKENS) for texts in CHATS]
    del loaded
    gc.collect()  # Granite takes 5 GiB each time.
    setup = Setup(ModelOptions(adapter=adapter))
    tuned, found = setup.load(build.plan()), []
    for texts, reply in zip(CHATS, replies, strict=True):
        prompt = setup.prompt(build.conversation(*texts), NEW_TOKENS)[0].input_ids.tolist()
        [ids] = setup.template.encode_texts([reply])
        with tuned.evaluating():
            [logits] = build.packed_logits(tuned, [build.example_of(prompt + ids)])
        found.append((prompt, reply, ids, logits[len(prompt) - 1 :].log_softmax(-1)))
    return found


def compare(name, types):
    options = {"system": SYSTEM, "max_steps": 3, "batch_size": 2, "learning_rate": 1e-3, "sample_replies": 0}
    glmtune.train(model=model(name), data=RECORDS, output=FOLDER / "run", overwrite=True, device="cpu", **options)
    gc.collect()
    cases = expected(adapter := FOLDER / "run" / "final")
    gc.collect()
    for kind in types:
        glmtune.export(adapter=adapter, output=FOLDER / "export", overwrite=True, format="gguf", gguf_type=kind)
        same_ids, same_replies, same_choices, differences = 0, 0, [], []
        with llama_cpp.serving(llama_cpp.install(), path := FOLDER / "export" / "model.gguf") as server:
            for texts, (prompt, reply, ids, logprobs) in zip(CHATS, cases, strict=True):
                same_ids += server.prompt_ids(messages(texts)) == prompt
                same_replies += server.reply(messages(texts), NEW_TOKENS) == reply
                for count, ours in enumerate(logprobs):
                    tokens, theirs = server.logprobs(prompt + ids[:count], LIKELIEST)
                    same_choices.append(tokens[0] == ours.argmax())
                    differences.append((ours[tokens] - theirs).abs())
        difference = torch.cat(differences)
        counts = (
            f"{same_ids} of {len(CHATS)} | {same_replies} of {len(CHATS)} | {sum(same_choices)} of {len(same_choices)}"
        )
        size = f"{path.stat().st_size / 2**20:.0f}"
        print(f"| {name} | {kind} | {size} | {counts} | {difference.mean():.1e} | {difference.max():.1e} |", flush=True)
        yield (
            same_ids == len(CHATS)
            and difference.mean() <= LIMITS[kind]
            and (kind != "f32" or same_replies == len(CHATS))
        )
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["smollm", "granite"])
    parser.add_argument("--types", nargs="+", choices=LIMITS, default=["f32", "q8_0"])
    chosen = parser.parse_args()
    columns = ["Model", "Type", "MiB", "Same prompt ids", "Same reply", "Same next token", "Mean difference", "Largest"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    met = [each for name in chosen.models for each in compare(name, chosen.types)]
    sys.exit(0 if all(met) else f"llama.cpp disagrees with {met.count(False)} of {len(met)} exports.")
