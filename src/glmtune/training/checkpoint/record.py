"""Build `run.yaml`, and check that the recipe matches on resuming and across ranks."""

from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

from glmtune.core.config.options import TrainOptions, flag
from glmtune.core.config.recipe import all_rank_names, recipe_names
from glmtune.core.config.user_code import absolute_reference
from glmtune.core.errors import InputError
from glmtune.core.reward_names import absolute_reward, reward_identity
from glmtune.core.storage.migration import RUN_FORMAT
from glmtune.core.version import VERSION
from glmtune.data.sources import absolute_name
from glmtune.distributed.context import DistributedContext

_CONTENT = {
    "model": "its weights",
    "adapter": "its weights",
    "teacher": "its weights",
    "reference": "its weights",
    "data": "its tokens",
    "reward": "the rewards",
}
# A run that left one of these to the model or its template may go on with it stated.
_MAY_BE_UNSTATED = ("thinking", "num_attention_heads")


def make_record(
    options: TrainOptions, fingerprints: dict[str, str | None], total: int, started: date
) -> dict[str, Any]:
    # Without `overwrite`, which would make this file a dangerous config.
    values = options.model_dump(exclude={"overwrite"})
    for name in ("data", "eval_data"):
        values[name] = [absolute_name(path) for path in values[name]]
    for name in ("adapter", "reference", "output"):
        if values[name] and (name == "output" or Path(values[name]).exists()):  # The others may be a hub's.
            values[name] = str(Path(values[name]).absolute())
    if options.converter:
        values["converter"] = absolute_reference(options.converter)
    if options.reward:
        values["reward"] = list(map(absolute_reward, options.reward))
        fingerprints = fingerprints | {"reward": reward_identity(options.reward)}
    versions = {"glmtune": VERSION} | {name: metadata.version(name) for name in ("torch", "transformers", "peft")}
    return {
        "format_version": RUN_FORMAT.version,
        **values,
        "total_steps": total,
        "started": started,
        "fingerprints": fingerprints,
        "versions": versions,
    }


def check_same_recipe(stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    differences = []
    for name in recipe_names(wanted["method"] if stored.get("method") == wanted["method"] else None):
        # An option that is newer than the run had its default there.
        before = stored.get(name, TrainOptions.model_fields[name].default)
        if before != wanted[name] and not (name in _MAY_BE_UNSTATED and None in (stored.get(name), wanted[name])):
            differences.append(f"{flag(name)} ({name} in run.yaml) was {before!r}, and is now {wanted[name]!r}")
    fingerprints = stored["fingerprints"] if isinstance(stored.get("fingerprints"), dict) else {}
    for name, what in _CONTENT.items():
        explained = name == "data" and differences and stored.get(name) == wanted[name]
        if fingerprints.get(name) != wanted["fingerprints"].get(name) and not explained:
            if name == "data" and "thinking" not in stored and not differences:
                raise _corrected_since_release_1(stored, wanted)
            differences.append(f"{flag(name)} was {stored.get(name)}, and {what} have changed")
    if differences:
        raise InputError(
            "\n".join([f"{wanted['output']} holds a run with another recipe:", *(f"  {line}" for line in differences)]),
            "Restore those to resume, choose another --output, or pass --overwrite to start again.",
        )


def check_ranks_match(record: dict[str, Any], evaluation_fingerprint: str | None, world: DistributedContext) -> None:
    """Refuse ranks whose options, model or data differ. Each node has its own copies."""
    own = {flag(name): record[name] for name in all_rank_names(record["method"])}
    own |= {"total_steps": record["total_steps"], **record["fingerprints"], "evaluation data": evaluation_fingerprint}
    first, *others = world.gather("the recipe", own)
    for rank, other in enumerate(others, start=1):
        if different := [name for name in first if other.get(name) != first[name]]:
            raise InputError(
                f"Rank {rank} and rank 0 differ in {', '.join(different)}.",
                "Give every node the same options and the same files.",
            )


def _corrected_since_release_1(stored: dict[str, Any], wanted: dict[str, Any]) -> InputError:
    return InputError(
        f"{wanted['output']} cannot be resumed: --data was {stored.get('data')}, and its tokens have changed.\n"
        "If the files are the same, that is because release 1 began this run, and wrote some reasoning, tool calls or "
        "fields of this data wrongly. Those tokens are now corrected; glmtune inspect shows them.",
        "Pass --overwrite to start again. To build on what it has learnt, choose another --output, and give its "
        "last checkpoint as --adapter (or --model, after full and freeze).",
    )
