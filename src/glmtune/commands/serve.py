"""`glmtune serve`: load a base model and its adapters behind an OpenAI-compatible server."""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glmtune.builders.hardware import managing_memory
from glmtune.builders.planner import PlanSelection, fit
from glmtune.builders.setup import Setup
from glmtune.commands.chat import prompt_shape
from glmtune.core.config.options import ModelOptions, ServeOptions
from glmtune.core.errors import InputError
from glmtune.core.system.extras import import_extra
from glmtune.core.system.sizes import show_size
from glmtune.methods.tuned import TunedModel
from glmtune.models.loading.weight_store import SharedWeights
from glmtune.planning.job import Generation
from glmtune.serving.served_model import ServedModel

if TYPE_CHECKING:
    from glmtune.serving.server import Server

_KEY_VARIABLE = "GLMTUNE_API_KEY"
_LESS_MEMORY = "Lower --batch-size or --max-length, or serve fewer adapters."


def run(options: ServeOptions) -> dict[str, Any]:
    with open_server(options) as server:
        server.serve_until_stopped()
    return {"url": server.url, "replies": server.worker.replies, "tokens": server.worker.tokens}


@contextmanager
def open_server(options: ServeOptions) -> Iterator["Server"]:
    """Yield a server with its port bound and its models loaded."""
    for library in ("fastapi", "uvicorn"):
        import_extra(library, "serve", "glmtune serve")
    from glmtune.serving.server import Server, bind

    options = options.model_copy(update={"api_key": options.api_key or os.environ.get(_KEY_VARIABLE)})
    with bind(options) as listener, managing_memory(options, _LESS_MEMORY):
        setups = _open_models(options)
        *tuned, base = setups.values()
        fitted, cache_tokens = _plan(tuned, base, options)
        loaded = base.load(fitted.plan)
        models = [*(_load_adapter(loaded, setup) for setup in tuned), loaded]
        served = {
            name: ServedModel(
                model,
                each.template,
                each.frame,
                each.usage.tools,
                each.check_examples,
                each.max_length,
                each.position_limit,
                each.family.architecture.vocab_size,
            )
            for (name, each), model in zip(setups.items(), models, strict=True)
        }
        with fitted.allocator_for_decoding():
            yield Server(listener, served, cache_tokens, options)


def _open_models(options: ServeOptions) -> dict[str, Setup]:
    """Return the adapters and then their base model, by the names that clients use."""
    shared = ModelOptions(**options.model_dump(include=set(ModelOptions.model_fields) - {"adapter"}))
    named = [
        (name, Setup(shared.model_copy(update={"adapter": folder}))) for name, folder in map(_named, options.adapter)
    ]
    if len(bases := dict.fromkeys(_base_of(setup) for _, setup in named)) > 1:
        raise InputError(
            f"The adapters were trained on different models: {' and '.join(bases)}.",
            "Start a server for each, or give --model (and --revision) if those are copies of one.",
        )
    base = _without_adapter(named[0][1], shared) if named else Setup(shared)
    model = base.family.folder.name
    named.append((_folder_name(model) if Path(model).exists() else model, base))
    names = [name for name, _ in named]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"Two models would be called {twice}.", "Name each adapter: --adapter NAME=FOLDER.")
    return dict(named)


def _base_of(setup: Setup) -> str:
    folder = setup.family.folder
    return (
        f"{folder.name} at {'commit' if folder.commit else 'revision'} {folder.revision}"
        if folder.revision
        else folder.name
    )


def _named(adapter: str) -> tuple[str, str]:
    match = re.fullmatch(r"([\w.:-]+)=(.+)", adapter)
    if match and not Path(adapter).exists():
        return match[1], os.path.expanduser(match[2])  # noqa: PTH111
    return _folder_name(adapter), adapter


def _folder_name(folder: str) -> str:
    """Name a model after its folder, or after its run if the folder is `final`."""
    path = Path(folder).resolve()
    return path.parent.name if path.name == "final" else path.name


def _without_adapter(tuned: Setup, options: ModelOptions) -> Setup:
    """Return the base model's setup. Its template may be known only from the adapter."""
    model = copy.copy(tuned)
    model.adapter = None
    is_known = options.template != "auto" or model.family.architecture.release
    told = not is_known and tuned.template.name.startswith("chatglm")
    return Setup(options.model_copy(update={"template": tuned.template.name}) if told else options, model=model)


def _plan(tuned: list[Setup], base: Setup, options: ServeOptions) -> tuple[PlanSelection, int]:
    """Plan for the most demanding adapter, and check that the others' weights fit too. Also return the cache's size."""

    def size(setup: Setup) -> int:
        values = sum(tensor.numel() for tensor in setup.adapter.tensors.values()) if setup.adapter else 0
        # A P-tuning prefix is held as weights, as their output, and in the cache.
        return 4 * values * (3 if setup.job().method().prefix_length else 1)

    planned = max(
        tuned, key=lambda each: (not each.job().method().allows_half_precision_weights, size(each)), default=base
    )
    longest = prompt_shape(base, base.max_length)
    at_once = 1 if options.num_beams > 1 else options.batch_size
    generation = Generation(longest, options.max_new_tokens, options.num_beams, at_once)
    fitted = fit(planned.job(generation=generation), options, options.dtype)
    if fitted.estimate and fitted.room.limit:
        needed = fitted.estimate.peak_bytes + sum(map(size, tuned)) - size(planned)
        if needed > fitted.room.limit:
            limit = f"{fitted.room.source} is {show_size(fitted.room.limit)}"
            raise InputError(f"With all its adapters the server needs {show_size(needed)}, and {limit}.", _LESS_MEMORY)
    return fitted, generation.cache_tokens(fitted.plan)


def _load_adapter(base: TunedModel, setup: Setup) -> TunedModel:
    assert setup.adapter
    setup.adapter.warn_of_other_weights(setup.family)
    model = TunedModel(setup.family, setup.job().method(), base.plan, setup.quantization)
    return model.load(SharedWeights(base.network))
