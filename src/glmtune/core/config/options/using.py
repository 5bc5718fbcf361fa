"""The commands that put a finished model to use."""

from typing import Literal

from pydantic import Field

from glmtune.core.config.options.fields import Count, Index, Options, Paths, PathText, Positive, Size, Text, option
from glmtune.core.config.options.model import ModelOptions
from glmtune.core.config.options.plan import PlanOptions
from glmtune.core.config.options.scoring import DecodingOptions


class ChatOptions(DecodingOptions, PlanOptions, ModelOptions):
    """Talk to a model in the terminal."""

    prompt: str | None = option(None, "answer this once, and exit")


class ExportOptions(PlanOptions, ModelOptions):
    """Write a stand-alone model, and check it against the trained one."""

    output: PathText = Field(description="a new or empty folder")
    overwrite: bool = option(False, "replace an earlier export in --output")
    layout: Literal["auto", "transformers", "original"] = option(
        "auto", "transformers' built-in tensor names where the model has them, or the published ones"
    )
    merge: bool | None = option(None, "merge LoRA into the weights (the default), or write the adapter alone")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto", "of the weights written; auto rounds nothing"
    )
    tolerance: Positive | None = option(None, "most that a logit may drift (default: by --dtype)")


class ServerOptions(Options):
    """server"""

    host: Text = option("127.0.0.1", "address to listen on; 0.0.0.0 for every network", min_length=1)
    port: Index = option(8000, "0 takes any free one", le=65535)
    api_key: Text | None = option(None, "clients must send it (default: $GLMTUNE_API_KEY, or none)", min_length=1)
    batch_size: Count = option(8, "replies generated at once")
    max_queue: Index = option(64, "requests that may wait their turn; more get status 429")
    max_body_size: Size = option("1MiB", "of a request; a larger one gets status 413", validate_default=True)


class ServeOptions(ServerOptions, DecodingOptions, PlanOptions, ModelOptions):
    """Answer OpenAI's API over HTTP."""

    adapter: Paths = option([], "folder of an adapter or a prefix, or NAME=FOLDER; repeatable")  # type: ignore[assignment]
