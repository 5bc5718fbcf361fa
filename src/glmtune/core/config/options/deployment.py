"""Options of `chat`, `export`, `serve` and `ui`."""

from typing import Literal

from glmtune.core.config.options.base import OUTPUT, PLAN, RECIPE, Options, option
from glmtune.core.config.options.evaluation import DecodingOptions
from glmtune.core.config.options.fields import Count, Index, Paths, PathText, Positive, Size, Text
from glmtune.core.config.options.model import ModelOptions
from glmtune.core.config.options.plan import PlanOptions


class ChatOptions(DecodingOptions, PlanOptions, ModelOptions):
    """Talk to a model in the terminal."""

    prompt: str | None = option(RECIPE, None, "answer this once, and exit")


class ExportOptions(PlanOptions, ModelOptions):
    """Write a stand-alone model, and check it against the trained one."""

    output: PathText = option(OUTPUT, ..., "new or empty folder to write")
    overwrite: bool = option(OUTPUT, False, "replace an earlier export in --output")
    format: Literal["safetensors", "gguf"] = option(
        OUTPUT,
        "safetensors",
        "a folder for transformers and vLLM, or model.gguf and a Modelfile for llama.cpp and Ollama",
    )
    gguf_type: Literal["f32", "f16", "bf16", "q8_0", "q4_0"] | None = option(
        OUTPUT, None, "type of a GGUF file's matrices (default: f16)"
    )
    layout: Literal["auto", "transformers", "original"] = option(
        OUTPUT, "auto", "tensor names: transformers' built-in ones where the model has them, or the published ones"
    )
    merge: bool | None = option(OUTPUT, None, "merge LoRA into the weights, or write only the adapter (default: merge)")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        OUTPUT, "auto", "dtype to write; auto is lossless"
    )
    tolerance: Positive | None = option(OUTPUT, None, "largest allowed difference in a logit (default: by the type)")


class ServerOptions(Options):
    """server"""

    host: Text = option(OUTPUT, "127.0.0.1", "address to listen on; 0.0.0.0 for every network", min_length=1)
    port: Index = option(OUTPUT, 8000, "port to listen on; 0 for any free one", le=65535)
    api_key: Text | None = option(OUTPUT, None, "key that clients must send (default: $GLMTUNE_API_KEY)", min_length=1)
    batch_size: Count = option(PLAN, 8, "replies generated at once")
    max_queue: Index = option(PLAN, 64, "maximum waiting requests; more get status 429")
    max_body_size: Size = option(PLAN, "1MiB", "request size limit; more gets status 413", validate_default=True)


class ServeOptions(ServerOptions, DecodingOptions, PlanOptions, ModelOptions):
    """Serve an OpenAI-compatible API."""

    adapter: Paths = option(RECIPE, [], "adapter folder, or NAME=FOLDER; repeatable")  # type: ignore[assignment]


class UiOptions(Options):
    """Open a web page for the whole job, from a spreadsheet to a tuned model."""

    port: Index = option(OUTPUT, 8765, "port to listen on, at 127.0.0.1; 0 for any free one", le=65535)
    browser: bool = option(OUTPUT, True, "open the page in the default browser")
    max_upload_size: Size = option(PLAN, "1GiB", "size limit of an uploaded file", validate_default=True)
