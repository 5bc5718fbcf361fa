"""`run.yaml`, and the check that a resumed run is the same run."""

from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

from glmtune.core.errors import InputError
from glmtune.core.manifest import FORMAT_VERSION
from glmtune.core.options import METHOD_OPTIONS, RecipeOptions, TrainOptions, flag
from glmtune.core.user_code import absolute_reference
from glmtune.core.version import VERSION
from glmtune.data.sources import absolute_name

# The model, the adapter and the data are compared by content instead, so they may move.
_RECIPE = [
    *(
        "method",
        "template",
        "mask_token",
        "quantize",
        "system",
        "prompt_prefix",
        "task",
        "max_length",
        "overflow",
        "eval_fraction",
    ),
    *("prompt_column", "response_column", "history_column", "text_column", "text_unit"),
    *("reasoning_column", "allow_special_tokens"),
    *("data_weights", "split", "order", "consumed_samples", "cross_document_attention", "boundary_loss"),
    *(name for name in RecipeOptions.model_fields if name not in ("epochs", "max_steps")),
]
_CONTENT = {"model": "its weights", "adapter": "its weights", "data": "its tokens"}


def make_record(
    options: TrainOptions, fingerprints: dict[str, str | None], total: int, started: date
) -> dict[str, Any]:
    # Without `overwrite`, which would make this file a dangerous config.
    values = options.model_dump(exclude={"overwrite"})
    for name in ("data", "eval_data"):
        values[name] = [absolute_name(path) for path in values[name]]
    for name in ("adapter", "output"):
        values[name] = values[name] and str(Path(values[name]).absolute())
    if options.converter:
        values["converter"] = absolute_reference(options.converter)
    versions = {"glmtune": VERSION} | {name: metadata.version(name) for name in ("torch", "transformers", "peft")}
    return {
        "format_version": FORMAT_VERSION,
        **values,
        "total_steps": total,
        "started": started,
        "fingerprints": fingerprints,
        "versions": versions,
    }


def check_same_recipe(stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    differences = []
    for name in (*_RECIPE, *(METHOD_OPTIONS[wanted["method"]] if stored.get("method") == wanted["method"] else ())):
        # An option that is newer than the run had its default there.
        before = stored.get(name, TrainOptions.model_fields[name].default)
        if before != wanted[name]:
            differences.append(f"{flag(name)} ({name} in run.yaml) was {before!r}, and is now {wanted[name]!r}")
    if stored.get("thinking") not in (None, wanted["thinking"]):
        differences.append(
            f"--thinking (thinking in run.yaml) was {stored['thinking']}, and is now {wanted['thinking']}"
        )
    for name, what in _CONTENT.items():
        explained = name == "data" and differences and stored.get(name) == wanted[name]
        if (stored.get("fingerprints") or {}).get(name) != wanted["fingerprints"][name] and not explained:
            if name == "data" and "thinking" not in stored and not differences:
                raise _corrected_since_release_1(stored, wanted)
            differences.append(f"{flag(name)} was {stored.get(name)}, and {what} have changed")
    if differences:
        raise InputError(
            "\n".join([f"{wanted['output']} holds a run with another recipe:", *(f"  {line}" for line in differences)]),
            "Restore those to resume, choose another --output, or pass --overwrite to start again.",
        )


def _corrected_since_release_1(stored: dict[str, Any], wanted: dict[str, Any]) -> InputError:
    return InputError(
        f"{wanted['output']} cannot be resumed: --data was {stored.get('data')}, and its tokens have changed.\n"
        "If the files are the same, that is because release 1 began this run, and wrote some reasoning, tool calls or "
        "fields of this data wrongly. Those tokens are now corrected; glmtune inspect shows them.",
        "Pass --overwrite to start again. To build on what it has learnt, choose another --output, and give its "
        "last checkpoint as --adapter (or --model, after full and freeze).",
    )
