"""Adapters in the layouts that LLaMA-Factory and ms-swift save."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import glmtune
from glmtune import InputError

from support import tiny

RECORD = tiny.chat_record("why", "a cat")


@pytest.fixture
def saved(llama, tmp_path):
    """A peft adapter where ms-swift puts it, and a function that gives its loss on a chat."""
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"], lora_dropout=0.05)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(llama), config).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight)
    model.save_pretrained(folder := tmp_path / "v0-20260101-120000" / "checkpoint-3")

    @torch.no_grad()
    def loss(**options):
        [row] = glmtune.inspect(model=llama, data=[RECORD], **options)["rows"]
        labels = torch.tensor([[-100, *row["target_ids"][:-1]]])
        return pytest.approx(model(torch.tensor([row["input_ids"]]), labels=labels).loss.item(), rel=1e-5)

    return folder, loss


def as_swift(folder, model, **arguments):
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path="/gone/.cache/modelscope/hub/a___b")
    (folder / "additional_config.json").write_text('{"lora_dtype": null, "lorap_emb_lr": 1e-06}')
    (folder / "args.json").write_text(json.dumps({"tuner_backend": "peft", "model": str(model)} | arguments))


def test_ms_swifts_arguments_give_the_base_and_the_system_prompt(saved, llama, tmp_path):
    folder, loss = saved
    as_swift(folder, llama, system="be blue")
    assert glmtune.evaluate(adapter=folder, data=[RECORD])["loss"] == loss(system="be blue")
    with pytest.raises(InputError, match="checkpoint-3"):
        glmtune.evaluate(adapter=tmp_path, data=[RECORD])
    as_swift(folder, llama, new_special_tokens=["<new>"])
    with pytest.raises(InputError, match="new_special_tokens"):
        glmtune.evaluate(adapter=folder, data=[RECORD])


def test_ms_swifts_own_tuner_loads(saved, llama):
    folder, loss = saved
    as_swift(folder, llama)
    (inner := folder / "default").mkdir()
    tensors = load_file(folder / "adapter_model.safetensors")
    names = {name: name.removeprefix("base_model.model.").replace(".weight", ".default.weight") for name in tensors}
    save_file({names[name]: tensor for name, tensor in tensors.items()}, inner / "adapter_model.safetensors")
    (folder / "adapter_model.safetensors").unlink()
    config = (folder / "adapter_config.json").rename(inner / "adapter_config.json")
    tiny.edit_json(config, swift_type="LORA", lorap_lr_ratio=16.0, lorap_emb_lr=1e-6, use_qa_lora=False)
    assert glmtune.evaluate(adapter=folder, data=[RECORD])["loss"] == loss()


def test_llama_factorys_output_dir_loads_with_the_named_template(saved, llama, tmp_path):
    folder, loss = saved
    tiny.byte_tokenizer().save_pretrained(folder)
    keys = {"model_name_or_path": str(llama), "adapter_name_or_path": str(folder), "template": "alpaca"}
    (tmp_path / "job.yaml").write_text(json.dumps(keys))
    assert glmtune.evaluate(tmp_path / "job.yaml", data=[RECORD])["loss"] == loss(
        template="llamafactory:alpaca", train_on_turn_end=True
    )
