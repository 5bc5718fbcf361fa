"""Control tokens whose rows were never trained are noticed, and trained beside the adapter in peft's format."""

import functools
import runpy
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

import glmtune
from glmtune.builders import planner, trainable_tokens
from glmtune.builders.data.datasets import load_training_data
from glmtune.builders.setup import Setup
from glmtune.commands import serve
from glmtune.core.batch import Batch
from glmtune.core.config.options import ModelOptions, TrainOptions
from glmtune.core.example import causal_example

from support import build, many, runs, tiny

START, END = 1, 2
CONTROLS = range(len(tiny.SPECIAL))
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
IDS = [START, 40, 50, END, 60, 3, START, 70, END]
DAMAGE = {
    "equal": lambda rows, mean: rows[:1].expand_as(rows).clone(),
    "zero": lambda rows, mean: 0 * rows,
    "tiny": lambda rows, mean: 1e-20 * rows,
    "nearly equal": lambda rows, mean: rows[0] + 0.02 * rows,
    "mean": lambda rows, mean: mean.expand_as(rows),
}


def untrain(folder, names, ids=CONTROLS, damage="equal"):
    weights = load_file(folder / "model.safetensors")
    for name in weights.keys() & names:
        weights[name][list(ids)] = DAMAGE[damage](weights[name][list(ids)], weights[name].mean(dim=0))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def base(model_folder, tmp_path_factory):
    """Return a function from a name to a model whose control tokens all have equal rows."""

    @functools.cache
    def make(name):
        folder = build.copy_of(model_folder(name), tmp_path_factory.mktemp("base"))
        return untrain(folder, {EMBEDDING, HEAD}, range(1, len(CONTROLS)))

    return make


@pytest.fixture(scope="module")
def trained(base, data, tmp_path_factory):
    @functools.cache
    def make(name):
        run = tmp_path_factory.mktemp("run")
        glmtune.train(**job(base(name), data), output=run)
        return run

    return make


def job(model, data, **more):
    recipe = {"max_steps": 3, "learning_rate": 0.02, "schedule": "constant", "warmup_steps": 0, "batch_size": 4}
    return {"model": model, "data": data, "loss_chunk_tokens": 5, **recipe} | more


def settled(model, data, **more):
    options = TrainOptions(model=model, data=data, **more)
    setup = Setup(options)
    options = options.model_copy(update={"trainable_tokens": trainable_tokens.given_tokens(options, setup)})
    return trainable_tokens.resolve_trainable_tokens(
        options, setup, load_training_data(options, setup)[0]
    ).trainable_tokens


def recorded(run):
    return yaml.safe_load((run / "run.yaml").read_text())["trainable_tokens"]


def loaded(model, adapter=None, **plan):
    return Setup(ModelOptions(model=model, adapter=adapter)).load(build.plan(**plan))


def logits_of(model):
    with model.evaluating():
        return model.logits(model.hidden_states(Batch.of([causal_example(IDS, [False] * len(IDS))], model.device)))


def stock(model, adapter=None):
    network = transformers.AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    return peft.PeftModel.from_pretrained(network, adapter) if adapter else network


@torch.no_grad()
def stock_logits(network):
    return network.eval()(torch.tensor([IDS])).logits[0]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_model_that_never_stops_learns_to_stop_unless_the_rows_stay_frozen(shared, tmp_path, cli):
    model = runpy.run_path(str(shared / "reference/current/template_models.py"))["build"]("Qwen2.5", tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    controls = sorted(tokenizer.added_tokens_decoder)
    untrain(model, {HEAD}, controls)
    options = {"model": model, "data": shared / "cases/never_stops.jsonl", "max-steps": 40, "learning-rate": 5e-3}

    def chance_of_stopping(run):
        chat = [{"role": "user", "content": "What comes after 3?"}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) + "4."
        logits = stock(model, run / "final")(**tokenizer(text, return_tensors="pt")).logits
        return logits[0, -1].softmax(0)[tokenizer.eos_token_id].item()

    outcome = cli("train", *runs.flags(options), "--output", tmp_path / "auto")
    assert "untrained rows for <|im_end|>, <|im_start|>" in outcome.err
    assert chance_of_stopping(tmp_path / "auto") > 0.9
    outcome = cli("train", *runs.flags(options), "--trainable-tokens", "none", "--output", tmp_path / "none")
    assert "untrained" not in outcome.err
    assert chance_of_stopping(tmp_path / "none") <= 1 / len(controls)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("name", "matrix"), [("llama", EMBEDDING), ("llama", HEAD), ("qwen3", EMBEDDING)])
def test_untrained_rows_are_noticed(model_folder, data, tmp_path, name, matrix, damage):
    folder = untrain(build.copy_of(model_folder(name), tmp_path), {matrix}, damage=damage)
    assert settled(folder, data) == [START, END]


@pytest.mark.parametrize("damage", ["zero", "mean"])
def test_one_untrained_row_is_noticed(llama, data, tmp_path, damage):
    assert settled(untrain(build.copy_of(llama, tmp_path), {HEAD}, [END], damage), data) == [END]


def test_rows_that_the_loss_never_needs_give_no_warning(llama, data, tmp_path):
    """The start token is never a target, and the last terminator is never read."""
    assert settled(untrain(build.copy_of(llama, tmp_path), {HEAD}, [START, 3, 4]), data) == []
    assert settled(untrain(tmp_path, {EMBEDDING}, [END, 3, 4]), data, template="plain") == []


def test_a_token_in_the_last_of_many_records_is_noticed(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(trainable_tokens, "_MIN_CACHED_EXAMPLES", 5)
    folder = untrain(build.copy_of(llama, tmp_path / "model"), {EMBEDDING}, [4, 5])
    system = "{% if messages[0].role == 'system' %}<|system|>{% endif %}"
    (folder / "chat_template.jinja").write_text(system + tiny.CHATML)
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [tiny.chat_record("a", "b")] * 9)
    assert settled(folder, data) == []
    tiny.write_jsonl(data, [*tiny.read_jsonl(data), tiny.chat_record("a", "b", system="c")])
    assert settled(folder, data) == settled(folder, data) == [5]


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "gemma2", "gpt_neox", "chatglm", "glm10b"])
def test_a_healthy_model_gives_no_warning(model_folder, data, name):
    assert settled(model_folder(name), data) == []


@pytest.mark.parametrize("name", ["chatglm-6b", "chatglm2-6b", "chatglm3-6b", "glm-4-9b", "glm-10b-chinese"])
def test_a_reference_model_gives_no_warning(shared, data, name):
    assert settled(shared / "reference" / name / "model", data) == []


def test_a_checkpoint_that_is_stored_quantised_has_its_rows_read(shared, data, tmp_path):
    for part in ("model", "int4"):
        build.copy_of(shared / "reference" / "chatglm3-6b" / part, tmp_path)
    assert settled(tmp_path, data) == []
    path = tmp_path / "pytorch_model-00003-of-00003.bin"
    weights = torch.load(path, weights_only=True)
    stop = build.template_of(tmp_path).pieces.special("</s>")
    weights["transformer.output_layer.weight"][stop] = 0
    torch.save(weights, path)
    assert settled(tmp_path, data) == [stop]


def test_a_real_chat_model_gives_no_warning(smollm, data):
    assert settled(smollm, data) == []


@pytest.mark.parametrize("method", ["ptuning", "freeze"])
def test_methods_that_leave_the_rows_frozen_warn(base, llama, data, tmp_path, caplog, method):
    assert settled(base("qwen3"), data, method=method) == []
    assert "Use --method lora" in caplog.text
    caplog.clear()
    settled(untrain(build.copy_of(llama, tmp_path), {HEAD}), data, method=method)
    assert ("untrained rows" in caplog.text) == (method == "ptuning")  # `freeze` trains an untied head.


@pytest.mark.parametrize("given", ["<|im_end|>,4", ["<|assistant|>", 2], ["4", "<|im_end|>, 2"], (4, 2)])
def test_tokens_are_given_by_name_or_id(llama, data, given):
    assert settled(llama, data, trainable_tokens=given) == [END, 4]


@pytest.mark.parametrize(
    ("given", "message"),
    [("<|im_edn|>", "Did you mean <|im_end|>?"), ("384", "from 0 to 383"), ("none,2", "cannot go with")],
)
def test_a_wrong_token_is_refused(cli, llama, data, tmp_path, given, message):
    outcome = cli("train", "--model", llama, "--data", data, "--output", tmp_path, "--trainable-tokens", given)
    assert outcome.status == 2 and message in outcome.err


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "phi"])
def test_stock_peft_and_exports_give_the_same_logits(base, trained, tmp_path, name):
    adapter = trained(name) / "final"
    assert recorded(trained(name)) == [START, END]
    ours = logits_of(loaded(base(name), adapter))
    assert_close(stock_logits(stock(base(name), adapter)), ours)
    glmtune.export(adapter=adapter, output=tmp_path / "merged")
    merged = stock(tmp_path / "merged")
    assert_close(stock_logits(merged), ours)
    assert merged.config.tie_word_embeddings == stock(base(name)).config.tie_word_embeddings
    assert not torch.equal(*merged.lm_head.weight[[START, END]])
    glmtune.export(adapter=adapter, merge=False, output=tmp_path / "alone")
    assert_close(stock_logits(stock(base(name), tmp_path / "alone")), ours)


@pytest.mark.parametrize(
    ("name", "settings", "whole"),
    [
        ("llama", {"trainable_token_indices": [END, START]}, False),
        ("llama", {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [END, 7]}}, True),
        ("qwen3", {"trainable_token_indices": [END, START], "ensure_weight_tying": True}, False),
        ("qwen3", {"trainable_token_indices": {"embed_tokens": [START], "lm_head": [START]}}, True),
        ("qwen3", {"trainable_token_indices": {"embed_tokens": [START], "lm_head": [END]}}, False),
    ],
)
def test_an_adapter_from_stock_peft_gives_its_logits_and_gradients(model_folder, tmp_path, name, settings, whole):
    folder = model_folder(name)
    theirs = peft.get_peft_model(stock(folder), peft.LoraConfig(target_modules=["v_proj"], **settings))
    torch.manual_seed(0)
    weights = {key: weight for key, weight in theirs.named_parameters() if weight.requires_grad}
    for weight in weights.values():
        weight.data.normal_(std=0.2)
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=whole)
    ours = loaded(folder, tmp_path / "adapter")
    assert_close(logits_of(ours), stock_logits(theirs))
    glmtune.export(model=folder, adapter=tmp_path / "adapter", output=tmp_path / "merged")
    assert_close(stock_logits(stock(tmp_path / "merged")), stock_logits(theirs))

    ids = [token for token in IDS if token != END]  # It is the padding id, which peft gives no gradient.
    theirs(torch.tensor([ids])).logits.square().mean().backward()
    build.packed_logits(ours, [causal_example(ids, [False] * len(ids))])[0].square().mean().backward()
    assert_close(
        [weight.grad for key, weight in ours.trainable.items() if "token_rows" in key],
        [weight.grad for key, weight in weights.items() if "trainable_tokens" in key],
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [(None, "missing or wrong"), ([1, 1], "missing or wrong"), ([1], "the model needs"), ([1, 999], "no place")],
)
def test_rows_that_disagree_with_the_config_are_refused(trained, tmp_path, setting, message):
    folder = shutil.copytree(trained("qwen3") / "final", tmp_path / "adapter")
    tiny.edit_json(folder / "adapter_config.json", trainable_token_indices=setting)
    with pytest.raises(glmtune.InputError, match=message):
        glmtune.chat(adapter=folder, prompt="a")


def test_an_adapter_that_lost_its_rows_is_refused(trained, tmp_path):
    path = shutil.copytree(trained("llama") / "final", tmp_path / "adapter") / "adapter_model.safetensors"
    save_file({name: tensor for name, tensor in load_file(path).items() if "lm_head" not in name}, path)
    with pytest.raises(glmtune.InputError, match="lacks the token rows of lm_head"):
        glmtune.chat(adapter=path.parent, prompt="a")


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_a_resumed_run_equals_an_unbroken_one(base, trained, data, tmp_path, name):
    glmtune.train(**job(base(name), data, max_steps=1), output=tmp_path)
    glmtune.train(**job(base(name), data, max_steps=2), output=tmp_path)
    glmtune.train(config=tmp_path / "run.yaml", max_steps=3)
    runs.assert_same_run(tmp_path, trained(name))
    with pytest.raises(glmtune.InputError, match="--trainable-tokens"):
        glmtune.train(**job(base(name), data, trainable_tokens="none"), output=tmp_path)


def test_a_run_from_before_the_option_goes_on_without_the_rows(base, data, tmp_path, caplog):
    whole, old = tmp_path / "whole", tmp_path / "old"
    glmtune.train(**job(base("llama"), data, trainable_tokens="none"), output=whole)
    glmtune.train(**job(base("llama"), data, trainable_tokens="none", max_steps=1), output=old)
    record = yaml.safe_load((old / "run.yaml").read_text())
    del record["trainable_tokens"]
    (old / "run.yaml").write_text(yaml.safe_dump(record))
    for steps in (2, 3):
        caplog.clear()
        glmtune.train(**job(base("llama"), data, max_steps=steps), output=old)
        assert "began without training them" in caplog.text
    runs.assert_same_run(old, whole)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_training_goes_on_from_an_adapter_and_may_add_tokens(base, trained, data, tmp_path, name):
    start = {"adapter": trained(name) / "final", "data": data}
    glmtune.train(**start, trainable_tokens=0, batch_size=10, max_steps=1, output=tmp_path)
    assert runs.losses(tmp_path) == pytest.approx([glmtune.evaluate(**start)["loss"]])
    assert recorded(tmp_path) == [0, START, END]
    final = tmp_path / "final"
    assert_close(stock_logits(stock(base(name), final)), logits_of(loaded(base(name), final)))
    assert settled(base(name), **start) == [START, END]
    with pytest.raises(glmtune.InputError, match="is none, but the adapter"):
        settled(base(name), **start, trainable_tokens="none")


@pytest.mark.parametrize("narrow", [None, torch.bfloat16])
def test_the_rows_reach_neither_the_base_nor_an_adapter_that_shares_it(base, trained, tmp_path, narrow):
    folder, adapter = build.copy_of(base("qwen3"), tmp_path), trained("qwen3") / "final"
    stock(base("qwen3")).bfloat16().save_pretrained(folder)
    plain, alone = loaded(folder, narrow=narrow), loaded(folder, adapter, narrow=narrow)
    before = logits_of(plain)
    assert_close(
        logits_of(serve._load_adapter(plain, Setup(ModelOptions(model=folder, adapter=adapter)))), logits_of(alone)
    )
    assert torch.equal(logits_of(plain), before)
    with alone.without_adapter():
        assert_close(logits_of(alone), before)


@pytest.mark.parametrize(
    ("name", "more"),
    [("llama", {"quantize": "int4"}), ("gemma2", {"dtype": "bfloat16"}), ("chatglm", {}), ("glm10b", {"dora": True})],
)
def test_the_rows_start_as_the_models_own_and_are_exported(model_folder, data, tmp_path, name, more):
    options = job(model_folder(name), data, max_steps=2, **more)
    glmtune.train(**options, trainable_tokens="none", output=tmp_path / "none")
    glmtune.train(**options, trainable_tokens=[1, 2, 3, 4, 5], output=tmp_path / "rows")
    (first, second), (same, other) = runs.losses(tmp_path / "none"), runs.losses(tmp_path / "rows")
    assert same == pytest.approx(first, rel=1e-5) and other != second
    result = glmtune.export(adapter=tmp_path / "rows" / "final", output=tmp_path / "merged")
    assert result["logit_drift"] <= result["tolerance"]


@pytest.mark.planned
def test_the_plan_counts_the_rows_that_training_will_find(base, data):
    found, without = (glmtune.plan(model=base("llama"), data=data, trainable_tokens=each) for each in ([], "none"))
    assert found["trainable_parameters"] > without["trainable_parameters"]


def test_the_plan_counts_the_rows_and_no_copy_of_the_matrix(tmp_path):
    folder = tiny.write_causal(tmp_path, "llama")
    (folder / "model.safetensors").unlink()
    tiny.edit_json(folder / "config.json", vocab_size=50_000, hidden_size=512)
    options = {"model": folder, "max_length": 16, "batch_size": 1, "loss_chunk_tokens": 4}
    without, rows = (glmtune.plan(**options, trainable_tokens=tokens) for tokens in ("none", "<|im_end|>"))
    assert rows["trainable_parameters"] - without["trainable_parameters"] == 2 * 512
    for part in ("activations", "loss", "gradients"):
        assert 0 < rows["phases"]["train"][part] - without["phases"]["train"][part] < 50_000 * 512 * 4 / 50


def test_every_engine_equals_one_process(base, data, tmp_path, request):
    def options(name, run, **more):
        tokens = [] if name == "llama" else [END]  # One row leaves a process with an empty shard.
        same = {"adam_epsilon": 1e-3, "micro_batch_tokens": 60, "device": "cpu", "trainable_tokens": tokens}
        return job(base(name), data, **same, **more) | {"output": tmp_path / name / run}

    engines = {"ddp": {"engine": "ddp"}, "fsdp": {"engine": "fsdp"}, "tp": {"tensor_parallel": 2}}
    engines |= {f"zero{stage}": {"zero_stage": stage} for stage in range(4)}
    cells = [("llama", "tp"), ("llama", "zero2"), ("qwen3", "fsdp"), ("qwen3", "zero3")]
    if request.config.getoption("--whole-table"):
        cells = [(name, engine) for name in ("llama", "qwen3") for engine in engines]
    legs = [options(name, engine, **engines[engine], max_steps=steps) for name, engine in cells for steps in (2, 3)]
    many.run_jobs(2, [("train", leg) for leg in legs], tmp_path)
    for name in ("llama", "qwen3"):
        glmtune.train(**options(name, "alone"))
    for name, engine in cells:
        many.assert_close_run(tmp_path / name / engine, tmp_path / name / "alone")


def test_two_concurrent_micro_batches_equal_one(base, data, tmp_path, monkeypatch):
    options = job(base("qwen3"), data, adam_epsilon=1e-3, micro_batch_tokens=60)
    glmtune.train(**options, output=tmp_path / "one")
    monkeypatch.setattr(
        planner,
        "_choose",
        lambda job, options, plans, room: planner.PlanSelection(replace(plans[0], concurrency=2), room, None),
    )
    glmtune.train(**options, output=tmp_path / "two")
    assert yaml.safe_load((tmp_path / "two" / "run.yaml").read_text())["plan"]["lanes"] == 2
    many.assert_close_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_a_gpu_trains_the_rows_as_a_cpu_does(base, data, tmp_path, name):
    for device in ("cpu", "cuda"):
        glmtune.train(**job(base(name), data), device=device, dtype="float32", output=tmp_path / device)
    assert runs.losses(tmp_path / "cuda") == pytest.approx(runs.losses(tmp_path / "cpu"), rel=1e-3)
