"""ChatGLM-6B, ChatGLM2, ChatGLM3 and GLM-4 against the numbers that their original code gives."""

import functools
import itertools
import json
import re

import pytest
import torch
from safetensors.torch import load_file

from glmtune.builders.setup import Setup
from glmtune.core.batch import Batch
from glmtune.core.chat.conversation import Conversation, Message
from glmtune.core.config.options import DecodingOptions, ModelOptions
from glmtune.core.example import blank_filling_example, causal_example
from glmtune.engines.gradients import accumulate_gradients
from glmtune.generation.decoding import generate
from glmtune.models.registry import open_family
from glmtune.weights.writing import DeferredTensor

from support import build, plain, tiny

V1, V2, V3, V4 = NAMES = ["chatglm-6b", "chatglm2-6b", "chatglm3-6b", "glm-4-9b"]
TWELVE = DecodingOptions(max_new_tokens=12)


class Reference:
    def __init__(self, folder):
        self.folder, self.name = folder, folder.name
        self.expected = json.loads((folder / "expected.json").read_text(encoding="utf-8"))
        self.tolerance, self.ids = self.expected["tolerance"], self.expected["special_ids"]
        self.arrays = load_file(folder / "expected.safetensors")
        self.model = build.tuned(folder / "model", chunk=64)
        self.template = build.template_of(folder / "model")
        self.cases = {case["name"]: case for case in self.expected["train"]}
        self.examples = {name: self._with_official_labels(case) for name, case in self.cases.items()}

    def _with_official_labels(self, case):
        tokens = case["input_ids"]
        example = causal_example(tokens, [False] * len(tokens))
        if self.name == V1:
            start = tokens.index(self.ids["<sop>"])
            mask = tokens.index(self.ids["[gMASK]" if self.ids["[gMASK]"] in tokens else "[MASK]"])
            example = blank_filling_example(tokens[:start], tokens[start:], mask)
        example.target_ids[:-1] = case["labels"][1:]
        return example

    def encode(self, text):
        if self.name == V4:
            return self.template._encoder.encode_text(text)
        return self.template.pieces.encode(text)

    def assert_logits(self, logits, key):
        close = {"atol": self.tolerance["logits_abs"], "rtol": 0}
        torch.testing.assert_close(logits[:, self.expected["logit_columns"]], self.arrays[key], **close)


@pytest.fixture(scope="module")
def load(shared):
    return functools.cache(lambda name: Reference(shared / "reference" / name))


@pytest.fixture(params=NAMES)
def ref(load, request):
    return load(request.param)


def dialogue(case, trained="last"):
    if "messages" not in case:
        texts = [
            *itertools.chain(*case["history"]),
            case["prompt"],
            *([case["response"]] if "response" in case else []),
        ]
        return build.conversation(*texts, trained=trained)
    messages = [
        Message(
            m["role"],
            m["content"],
            m["role"] == "assistant",
            m.get("metadata", ""),
            json.dumps(m["tools"]) if "tools" in m else "",
        )
        for m in case["messages"]
    ]
    return Conversation(tuple(messages))


def test_tokenizer(ref):
    # The original also turns these into their ids, which glmtune never does to a user's text.
    literal = {V1: r"\s*(<sop>|<eop>|<pad>|<unk>|\[MASK\])\s*", V4: f"({'|'.join(map(re.escape, ref.ids))})"}
    for case in ref.expected["tokenizer"]:
        assert ref.encode(case["text"]) == case["ids_plain"], case["name"]
        assert ref.encode("".join(ref.template.split_text(case["text"]))) == case["ids_plain"], case["name"]
        parts = re.split(literal.get(ref.name, "(?!)"), case["text"])
        by_part = [[ref.ids[part]] if number % 2 else ref.encode(part) for number, part in enumerate(parts)]
        assert list(itertools.chain(*by_part)) == case["ids"], case["name"]
        # The stored text has two quirks of transformers: spaces removed before punctuation, and added around tokens.
        as_typed = ref.name == V4 or (ref.name, case["name"]) == (V1, "punctuation_spacing")
        assert ref.template.decode(case["ids"], show_special=ref.name == V4) == case["text" if as_typed else "decoded"]


def test_chat_prompts(ref):
    for case in ref.expected["chat"] + ref.expected["generate"]:
        ids = ref.template.prompt(dialogue(case)).input_ids.tolist()
        if (ref.name, case["name"]) == (V4, "literal_special_text"):  # Its original lets a user write a role.
            assert ids == [*case["input_ids"][:3], *ref.encode("\n" + case["prompt"]), case["input_ids"][-1]]
        else:
            assert ids == case["input_ids"], case["name"]


def test_template_gives_the_ids_and_targets(ref):
    for row in ref.expected["plain"]["examples"]:
        example = ref.template.encode(dialogue(row))
        assert example.input_ids.tolist() == ref.cases[row["name"]]["input_ids"]
        assert example.positions.squeeze().tolist() == ref.cases[row["name"]]["position_ids"]
        assert build.targets_of(example) == row["target_ids"]
        assert ref.template.reply_text(row["target_ids"][:-1]) == ref.template.round_trip(row["response"])


@pytest.mark.parametrize("name", [V3, V4])
def test_every_reply_is_trained_as_the_official_code_trains_it(load, name, tmp_path, cli):
    ref = load(name)
    cases = [case for case in ref.cases.values() if not case.get("combine")]
    records = [
        {"messages": case["messages"]}
        if "messages" in case
        else tiny.chat_record(*(m.content for m in dialogue(case).messages))
        for case in cases
    ]
    data = tiny.write_jsonl(tmp_path / "d.jsonl", records)
    rows = cli("inspect", "--model", ref.folder / "model", "--data", data, "--limit", 9, "--json").json["rows"]
    assert [row["input_ids"] for row in rows] == [case["input_ids"] for case in cases]
    assert [row["target_ids"] for row in rows] == [[*case["labels"][1:], -100] for case in cases]


@pytest.mark.parametrize("name", [V3, V4])
def test_a_call_ends_in_the_observation_token(load, name):
    ref = load(name)
    asked = dialogue(next(case for case in ref.expected["chat"] if case["name"] == "tool")).before(-1)
    *reply, terminator = build.targets_of(ref.template.encode(asked))
    assert terminator == ref.ids["<|observation|>"] and terminator in ref.template.stop_ids
    assert ref.template.reply_text(reply) == "get_weather\n" + asked.messages[-1].content


def test_chatglm6b_positions_and_masks(load):
    ref = load(V1)
    for name, example in ref.examples.items():
        assert example.positions.tolist() == ref.cases[name]["position_ids"]
    packed = Batch.of(list(ref.examples.values()), torch.device("cpu"))
    masks = [ref.arrays[f"train.{name}.may_attend"].bool() for name in ref.examples]
    assert torch.equal(plain.visibility(packed.segments), torch.block_diag(*masks))
    with_header = build.conversation("[Round 0]\n问：你好\n答：", ref.cases["round0_header"]["response"])
    assert ref.template.encode(with_header).input_ids.tolist() == ref.cases["round0_header"]["input_ids"]


@torch.no_grad()
def test_logits_alone_and_packed(ref):
    for order in build.orders(list(ref.examples), pairs=ref.name == V1):
        for name, logits in zip(order, build.packed_logits(ref.model, [ref.examples[n] for n in order]), strict=True):
            ref.assert_logits(logits, f"train.{name}.logits")
            wanted = ref.arrays[f"train.{name}.logsumexp"]
            torch.testing.assert_close(logits.logsumexp(1), wanted, atol=ref.tolerance["logits_abs"], rtol=0)


def test_token_losses_and_gradients_alone_and_packed(ref):
    module, adapter = ref.model.network.module, open_family(str(ref.folder / "model")).state_dict_adapter
    for order in build.orders(list(ref.examples), pairs=ref.name == V1):
        module.zero_grad()
        losses = accumulate_gradients(ref.model, [ref.examples[name] for name in order])
        wanted = [loss for name in order for loss in ref.cases[name]["token_losses"]]
        assert losses.tolist() == pytest.approx(wanted, abs=ref.tolerance["token_loss_abs"])
        shares = {name: ref.examples[name].target_count / len(wanted) for name in order}
        mean = sum(share * ref.cases[name]["loss"] for name, share in shares.items())
        assert losses.mean().item() == pytest.approx(mean, abs=ref.tolerance["loss_abs"])
        ours = {name: DeferredTensor.of(weight.grad) for name, weight in module.named_parameters()}
        ours = adapter.to_files(ref.model.network, ours)
        for parameter in ref.expected["grad_parameters"]:
            gradient = sum(share * ref.arrays[f"train.{name}.grad.{parameter}"] for name, share in shares.items())
            tolerance = ref.tolerance["grad_rel_to_max"] * gradient.abs().max()
            assert (ours[parameter].whole() - gradient).abs().max() <= tolerance


def test_greedy_output_alone_and_together(ref):
    wanted = ref.expected["generate"]
    for group in [*([case] for case in wanted), wanted, wanted[::-1]]:
        replies = generate(ref.model, ref.template, [ref.template.prompt(dialogue(case)) for case in group], TWELVE)
        assert [reply.ids for reply in replies] == [case["new_ids"] for case in group]
        assert [ref.template.reply_text(reply.ids) for reply in replies] == [case["text"] for case in group]


def check_variant(ref, name, **options):
    variant = ref.expected["variants"][name]
    model = Setup(ModelOptions(**options)).load(build.plan(chunk=64))
    rows = variant["train"]
    for group in [*([row] for row in rows), rows, rows[::-1]]:
        losses = accumulate_gradients(model, [ref.examples[row["name"]] for row in group])
        wanted = [loss for row in group for loss in row["token_losses"]]
        assert losses.tolist() == pytest.approx(wanted, abs=ref.tolerance["token_loss_abs"])
    ref.assert_logits(
        build.packed_logits(model, [ref.examples["long"], ref.examples["short"]])[1], f"{name}.short.logits"
    )
    if "generate" in variant:
        prompts = [ref.template.prompt(dialogue(case)) for case in ref.expected["generate"]]
        assert generate(model, ref.template, prompts, TWELVE)[0].ids == variant["generate"]["new_ids"]


@pytest.mark.parametrize("name", ["ptuning_plain", "ptuning_projection", "lora"])
def test_official_adapters(ref, name):
    check_variant(ref, name, model=ref.folder / "model", adapter=ref.folder / ref.expected["variants"][name]["path"])


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("name", [V1, V2, V3])
def test_quantised_checkpoints_and_quantising_on_load(load, name, kind, tmp_path):
    ref = load(name)
    for part in ("model", kind):
        build.copy_of(ref.folder / part, tmp_path)
    check_variant(ref, kind, model=tmp_path)
    check_variant(ref, kind, model=ref.folder / "model", quantize=kind)


def test_eval_and_chat_commands(ref, cli):
    result = cli("eval", "--model", ref.folder / "model", "--data", ref.folder / "plain.jsonl", "--json").json
    assert result["loss"] == pytest.approx(ref.expected["plain"]["response_loss_token_mean"], abs=1e-4)
    assert result["target_tokens"] == ref.expected["plain"]["response_tokens"]
    case = ref.expected["generate"][0]
    reply = cli("chat", "--model", ref.folder / "model", "--prompt", case["prompt"], "--max-new-tokens", 12, "--json")
    assert reply.json == {"reply": case["text"]}
