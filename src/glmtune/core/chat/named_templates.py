"""What LLaMA-Factory's template names stand for, as `--template llamafactory:NAME` takes them."""

import json
from dataclasses import dataclass, replace

PREFIX = "llamafactory:"


@dataclass(frozen=True)
class ChatFormat:
    """The text around each message. `{}` is its content; `{bos}` and `{eos}` are the tokenizer's tokens."""

    user: str
    reply_start: str
    reply: str
    system: str = "{}"
    opening: str = ""
    system_is_in_question: bool = False

    def jinja(self) -> str:
        """A chat template that writes this format. It takes any role but assistant and system for a user."""
        system = _expression(self.system, "message.content")
        on_system = f"{{% set held.text = {system} %}}" if self.system_is_in_question else f"{{{{ {system} }}}}"
        start = _expression(self.reply_start)
        return (
            f"{{% set held = namespace(text='') %}}{{{{ {_expression(self.opening)} }}}}"
            f"{{% for message in messages %}}{{% if message.role == 'system' %}}{on_system}"
            f"{{% elif message.role == 'assistant' %}}{{{{ {start} ~ {_expression(self.reply, 'message.content')} }}}}"
            f"{{% else %}}{{{{ {_expression(self.user, 'held.text ~ message.content')} }}}}{{% set held.text = '' %}}"
            f"{{% endif %}}{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {start} }}}}{{% endif %}}"
        )


def _expression(pattern: str, content: str = "") -> str:
    text = json.dumps(pattern, ensure_ascii=False)
    for slot, value in (("{bos}", "(bos_token or '')"), ("{eos}", "eos_token"), ("{}", content)):
        text = text.replace(slot, f'" ~ {value} ~ "')
    return text


@dataclass(frozen=True)
class NamedTemplate:
    format: ChatFormat | None = None
    """None where only the model's own template writes the format."""
    markers: tuple[str, ...] = ()
    """Special tokens that show whether a model is one that the name is meant for."""
    system: str | None = None
    """The system prompt of a record without one."""
    reasons: bool = False
    """Whether LLaMA-Factory's `enable_thinking` applies."""


def _turns(start: str, middle: str, end: str, opening: str = "", reply_role: str = "assistant") -> ChatFormat:
    """A format in which every turn is `start`, the role, `middle`, the content and `end`."""
    user, system = (f"{start}{role}{middle}{{}}{end}" for role in ("user", "system"))
    return ChatFormat(user, f"{start}{reply_role}{middle}", "{}" + end, system, opening)


_HELPFUL = "You are a helpful assistant."
_CURIOUS = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
_ALPACA = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
)
_IM = ("<|im_start|>", "<|im_end|>")
_CHATML = NamedTemplate(_turns("<|im_start|>", "\n", "<|im_end|>\n"), _IM)
_LLAMA2 = NamedTemplate(ChatFormat("{bos}[INST] {} [/INST]", "", "{}{eos}", "<<SYS>>\n{}\n<</SYS>>\n\n", "", True))
_GEMMA_TURNS = _turns("<start_of_turn>", "\n", "<end_of_turn>\n", "{bos}", "model")
_GRANITE = NamedTemplate(_turns("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>\n"), ("<|start_of_role|>",))
_DEEPSEEK = NamedTemplate(ChatFormat("<｜User｜>{}", "<｜Assistant｜>", "{}{eos}", opening="{bos}"), ("<｜User｜>",))
_GLM = NamedTemplate(markers=("[gMASK]", "<|assistant|>"))

_BY_NAMES = {
    "default": NamedTemplate(ChatFormat("Human: {}{eos}\n", "Assistant:", "{}{eos}\n", "System: {}{eos}\n")),
    "empty": NamedTemplate(ChatFormat("{}", "", "{}{eos}")),
    "alpaca": NamedTemplate(ChatFormat("### Instruction:\n{}\n\n", "### Response:\n", "{}{eos}\n\n"), system=_ALPACA),
    "vicuna llava llava_next llava_next_video video_llava": NamedTemplate(
        ChatFormat("USER: {} ", "ASSISTANT:", "{}{eos}"), system=_CURIOUS
    ),
    "chatml yi smollm falcon_h1 intern_s1 qwen3_nothink qwen3_vl_nothink qwen3_omni_nothink qwen3_5_nothink": _CHATML,
    "qwen": replace(_CHATML, system=f"You are Qwen, created by Alibaba Cloud. {_HELPFUL}"),
    "qwen2_vl qwen2_audio qwen2_omni llava_next_qwen minicpm_v minicpm_v_4_6": replace(_CHATML, system=_HELPFUL),
    "qwen3 qwen3_vl qwen3_omni qwen3_5 qwen3_6 keye_vl": replace(_CHATML, reasons=True),
    "smollm2": replace(_CHATML, system="You are a helpful AI assistant named SmolLM, trained by Hugging Face."),
    "chatml_de": replace(_CHATML, system="Du bist ein freundlicher und hilfsbereiter KI-Assistent."),
    "opencoder": replace(_CHATML, system="You are OpenCoder, created by OpenCoder Team."),
    "mimo": replace(_CHATML, system=_HELPFUL, reasons=True),
    "cpm4": NamedTemplate(_turns("<|im_start|>", "\n", "<|im_end|>\n", "{bos}"), _IM),
    "phi4": NamedTemplate(_turns("<|im_start|>", "<|im_sep|>", "<|im_end|>"), (*_IM, "<|im_sep|>")),
    "phi": NamedTemplate(_turns("<|", "|>\n", "<|end|>\n"), ("<|user|>", "<|end|>")),
    "phi4_mini": NamedTemplate(_turns("<|", "|>", "<|end|>"), ("<|user|>", "<|end|>")),
    "zephyr": NamedTemplate(_turns("<|", "|>\n", "{eos}"), system="You are Zephyr, a helpful assistant."),
    "llama2": _LLAMA2,
    "llama2_zh": replace(_LLAMA2, system=f"{_HELPFUL} 你是一个乐于助人的助手。"),
    "llama3 mllama llava_next_llama3": NamedTemplate(
        _turns("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>", "{bos}"),
        ("<|start_header_id|>", "<|eot_id|>"),
    ),
    "mistral": NamedTemplate(ChatFormat("[INST] {}[/INST]", "", " {}{eos}", "{}\n\n", "{bos}", True)),
    "gemma gemma2 gemma3 gemma3n": NamedTemplate(
        replace(_GEMMA_TURNS, system="{}\n\n", system_is_in_question=True), ("<start_of_turn>", "<end_of_turn>")
    ),
    "granite3": _GRANITE,
    "granite4": replace(_GRANITE, system="You are Granite, developed by IBM. You are a helpful AI assistant."),
    "deepseek": NamedTemplate(ChatFormat("User: {}\n\n", "Assistant:", "{}{eos}", "{}\n\n", "{bos}")),
    "deepseek3": _DEEPSEEK,
    "deepseekr1": replace(_DEEPSEEK, reasons=True),
    "glm4 glm_ocr": _GLM,
    "glm4_moe glm4_7 glmz1 glm4v glm4_5v": replace(_GLM, reasons=True),
    "gemma4 gemma4n": NamedTemplate(markers=("<|turn>",), system=_HELPFUL, reasons=True),
    "gpt_oss": NamedTemplate(markers=("<|channel|>",), reasons=True),
    "llama4": NamedTemplate(markers=("<|header_start|>",)),
    "ministral ministral3 mistral_small pixtral": NamedTemplate(markers=("[INST]",)),
    "aeva ernie_vl hy3 kimi_vl mimo_v2 mimo_vl minimax2 seed_oss youtu": NamedTemplate(reasons=True),
    "bailing bailing_v2 breeze chatglm2 chatglm3 cohere dbrx deepseekcoder dots_ocr ernie ernie_nothink exaone falcon "
    "fewshot granite3_vision hunyuan hunyuan_small index intern2 intern_vl lfm2 lfm2_vl llava_next_mistral "
    "llava_next_video_mistral llava_next_video_yi llava_next_yi minicpm_o minimax1 moonlight olmo openchat "
    "openchat-3.6 paligemma paligemma_chat phi_small sailor seed_coder solar starchat telechat2 xuanyuan yi_vl "
    "youtu_vl yuan": NamedTemplate(),
}
NAMED_TEMPLATES = {name: template for names, template in _BY_NAMES.items() for name in names.split()}
