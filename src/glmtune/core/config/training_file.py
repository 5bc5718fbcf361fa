"""Point `eval`, `predict`, `chat`, `export` and `serve` at the result and the data of a training file's run."""

import glob
import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from glmtune.core.config.in_memory import is_in_memory
from glmtune.core.config.options import (
    DataOptions,
    EvalOptions,
    ExportOptions,
    ModelOptions,
    Options,
    PredictOptions,
    TrainOptions,
    flag,
)
from glmtune.core.config.recipe import recipe_has_changed
from glmtune.core.config.resolve import read_config
from glmtune.core.errors import InputError
from glmtune.core.reward_names import BUILT_IN_REWARDS
from glmtune.core.storage.files import read_text
from glmtune.core.storage.manifest import read_manifest
from glmtune.core.storage.run_results import last_checkpoint, option_that_loads
from glmtune.core.storage.table_files import TABLE_SUFFIXES, table_suffix

log = logging.getLogger(__name__)

_RECORD = "run.yaml"
_ONLY_FOR_TRAINING = TrainOptions.model_fields.keys() - EvalOptions.model_fields.keys()
_ONLY_FOR_EXPORT = ExportOptions.model_fields.keys() - TrainOptions.model_fields.keys()
_ALSO_FOR_EXPORT = {"output", "overwrite"}
_MODEL_OPTIONS = [name for name in ModelOptions.model_fields if name not in ("adapter", "dtype", "max_length")]
# Not `converter`: code is run only when the user's own command or file names it.
_DATA_OPTIONS = [
    *(name for name in DataOptions.model_fields if name not in ("data_workers", "converter")),
    *("beta", "reference", "simpo_gamma", "desirable_weight", "undesirable_weight"),
    *("max_length", "dtype", "data_weights", "eval_data", "eval_fraction", "eval_size", "seed"),
    *("teacher", "teacher_quantize", "distill_temperature", "cross_entropy_share"),
]
_COLUMN_OPTIONS = ("prompt_column", "response_column", "history_column", "text_column", "text_unit")
_PATHS = ("model", "tokenizer", "teacher", "reference", "data", "eval_data")


class TrainingFile:
    """A YAML file of training options, and the run in its `output` if that has begun."""

    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        self._path, self._values = path, _normalised(values)
        output = self._values.get("output")
        self._run = Path(output) if isinstance(output, str) else None
        if "format_version" in values and path.name == _RECORD and path.with_name("metrics.jsonl").exists():
            self._run = path.parent  # The folder may have moved since `output` was recorded.
        stored = self._run / _RECORD if self._run else None
        record = read_config(stored)[0] if stored and os.path.isfile(stored) else {}  # noqa: PTH113
        self._record = record if "format_version" in record else {}
        if stored and self._record and recipe_has_changed(read_text(stored), record):
            log.warning("%s is damaged or edited: its recipe is not the one that the run was trained with.", stored)

    @classmethod
    def of(cls, path: Path, values: Mapping[str, Any], kind: type[Options]) -> "TrainingFile | None":
        """Return None if the file, read by the command `kind`, is not a training file."""
        keys = {name for name, value in values.items() if value is not None}
        file = cls(path, values)
        if file._record or keys & _ONLY_FOR_TRAINING - _ALSO_FOR_EXPORT:
            return file
        # With an adapter and no sign of training, `output` is where `export` writes it.
        is_for_export = keys & _ONLY_FOR_EXPORT or (kind is ExportOptions and "adapter" in keys)
        is_for_predict = file._run and table_suffix(file._run) in TABLE_SUFFIXES
        return file if {"data", "output"} <= keys and not (is_for_export or is_for_predict) else None

    def values_for(self, kind: type[Options], given: Mapping[str, Any]) -> dict[str, Any]:
        """Return overrides for the file's values, where None removes one, and log which weights they load."""
        named = {name: given.get(name) or self._inside_the_run(name) for name in ("model", "adapter")}
        result = self._run / "final" if self._run and self._record else None
        option = option_that_loads(result) if result else None
        from_run = all(map(self._is_in_run, _as_list(named["adapter"] or named["model"])))
        # These mean something else in training.
        values: dict[str, Any] = dict.fromkeys(["batch_size", "output", "overwrite"])
        if (self._record or self._values).get("task") == "grpo":
            values |= dict.fromkeys(["temperature", "top_p", "top_k"]) | self._of_grpo(kind, given)
        if kind is ExportOptions:
            values["dtype"] = values["stream_weights"] = None
            if not given.get("output"):
                raise InputError(
                    f"--output is missing: {self._path} is a training file, so its `output` is the run folder.",
                    "Give --output with a new folder for the export.",
                )
        wanted = [*(_MODEL_OPTIONS if from_run else ()), *(_DATA_OPTIONS if kind is EvalOptions else ())]
        if kind is PredictOptions:
            values |= self._for_predicting(given)
            wanted += [*_COLUMN_OPTIONS, "dtype"]
        values |= self._as_trained([name for name in wanted if not named.get(name, given.get(name) is not None)])
        if option and not any(named.values()):
            assert result
            values |= {"adapter": None, option: str(result)}
            self._announce_result(result, option, values.get("model"))
        else:
            self._announce_other(self._values | values | dict(given), any(named.values()), option)
        if from_run and option == "adapter" and not given.get("tokenizer") and self._has_tokenizer_from_the_hub:
            values["tokenizer"] = None  # The adapter names that tokenizer's files at the commit of training.
        if self._is_in_run(given.get("model") or values.get("model") or named["model"]):
            values |= dict.fromkeys(["tokenizer", "num_attention_heads", "revision"])  # A saved model has its own.
        manifest = read_manifest(result) if result and from_run else None
        if manifest and "data" in given:
            values |= dict.fromkeys(manifest.columns.options)  # The result has them, and allows other layouts too.
        converter = self._record.get("converter") if kind in (EvalOptions, PredictOptions) else None
        is_reminded = manifest and manifest.columns.converter
        if converter and not (self._values.get("converter") or given.get("converter") or is_reminded):
            log.warning("The run read its data with --converter %s. Give that here too.", converter)
        if kind is EvalOptions:
            values |= self._for_scoring(self._values | values, given, from_run)
        if kind is EvalOptions and (task := given.get("task")):  # The run's own task may have other options.
            values |= {name: None for name in kind.model_fields if task not in (kind.spec(name).tasks or [task])}
        return values

    @property
    def _has_tokenizer_from_the_hub(self) -> bool:
        versions = self._record.get("versions")
        return isinstance(versions, dict) and "tokenizer_commit" in versions

    def _of_grpo(self, kind: type[Options], given: Mapping[str, Any]) -> dict[str, Any]:
        """The run's limit on replies, and its rewards unless they are code, which only the user's own file may name."""
        values = self._as_trained(["max_new_tokens"]) if "max_new_tokens" in kind.model_fields else {}
        if kind is not EvalOptions:
            return values
        if given.get("task") not in (None, "grpo"):
            return values | dict.fromkeys(["reward", "reward_weights", "beta"])
        if given.get("reward"):
            return values | {"reward_weights": None}
        rewards = list(map(str, _as_list(self._record.get("reward"))))
        if all(each.partition("=")[0].replace("-", "_") in BUILT_IN_REWARDS for each in rewards):
            return values | self._as_trained(["reward", "reward_weights"])
        if not self._values.get("reward"):
            log.warning("The run was trained with --reward %s. Give that here too.", " --reward ".join(rewards))
        return values

    def _for_predicting(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Remove the values that describe the training data's files."""
        if not given.get("data"):
            raise InputError(
                f"--data is missing: {self._path} is a training file, so its `data` is what it trains on.",
                "Give --data with the file to answer.",
            )
        return dict.fromkeys(["sheet", "encoding", "skip_bad_records"])

    def _for_scoring(self, run: Mapping[str, Any], given: Mapping[str, Any], from_run: bool) -> dict[str, Any]:
        """The fields that `RunEvalOptions` adds."""
        values: dict[str, Any] = {"started": str(self._record.get("started") or "") or None}
        if "data" in given or "split" in given:
            values |= dict.fromkeys(["eval_data", "eval_fraction", "eval_size", "data_weights"])
            values |= {"max_samples": None} if "data" in given else {}
            is_passed = any(map(is_in_memory, _as_list(given.get("data"))))  # Any records have the same name.
            if is_passed or ("data" in given and _absolute(given["data"]) != _absolute(run.get("data"))):
                values["split"] = None  # It divides the training corpus, not this one.
            elif not (given.get("split") or run.get("split")) and all(map(os.path.isfile, _absolute(run.get("data")))):
                log.warning("--data is what %s trains on, so the scores are not those of held-out data.", self._path)
            return values
        if not run.get("data"):  # The training data was a flag, and no run tells which.
            return values | {"data": run.get("eval_data"), "eval_data": None}
        same_tokens = from_run and not given.keys() & {*_MODEL_OPTIONS, *_DATA_OPTIONS} - {"model", "seed", "dtype"}
        return values | {
            "finds_held_out": True,
            "training_seed": self._record.get("seed", run.get("seed")),  # A --seed given here is for sampling.
            "training_fingerprint": (self._record.get("fingerprints") or {}).get("data") if same_tokens else None,
        }

    def _as_trained(self, names: list[str]) -> dict[str, Any]:
        """The values that the run recorded. Flags may have overridden the file's, or it was edited since."""
        values = {name: self._record[name] for name in names if name in self._record}
        if not values.get("eval_data") and values.get("eval_fraction") is None and not values.get("eval_size"):
            values.pop("eval_data", None)  # Data that the file has gained since was not trained on either.
        for name in _PATHS:
            stated = self._values.get(name)
            if stated and name in values and (_absolute(stated) == _absolute(values[name]) or _is_gone(values[name])):
                values[name] = stated
        for name, value in values.items():
            if (stated := self._values.get(name)) not in (None, "", "auto", [], value):
                log.info("The run had %s %s, which overrides the %s in %s.", flag(name), value, stated, self._path)
        return values

    def _announce_result(self, result: Path, option: str, model: str | None) -> None:
        what = f"the adapter {result}, on {model}" if option == "adapter" else f"the model {result}"
        log.info("Using the run's result: %s. --adapter or --model chooses other weights.", what)
        if not result.with_name("summary.json").exists():
            log.warning("The run has been resumed since it saved %s, and has not finished again.", result)

    def _announce_other(self, values: Mapping[str, Any], is_chosen: bool, option: str | None) -> None:
        model, adapters = values.get("model"), ", ".join(map(str, _as_list(values.get("adapter"))))
        what = f"the adapter {adapters}{f', on {model}' if model else ''}" if adapters else f"the model {model}"
        if not (model or adapters):
            return  # The missing --model is refused.
        if is_chosen:
            unused = option and not any(map(self._is_in_run, [model, *_as_list(values.get("adapter"))]))
            log.info("Using %s, as given%s.", what, f", and not the result in {self._run}" if unused else "")
            return
        remedy = "Train it first, or give --adapter or --model."
        if self._run is None:
            cause, remedy = f"{self._path} names no `output`", f"To use a run's result, give that run's {_RECORD}."
        elif not self._record:
            cause = f"Nothing has been trained in {self._run} yet"
        else:
            cause, remedy = f"The run in {self._run} has not finished", "`glmtune train` resumes it."
            if checkpoint := last_checkpoint(self._run):
                remedy += f" To try its last checkpoint, give --{option_that_loads(checkpoint)} {checkpoint}."
        log.warning("%s, so this uses the untuned starting point: %s. %s", cause, what, remedy)

    def _inside_the_run(self, name: str) -> str | None:
        """The file's value for `name` if it is inside the run, where it cannot be a starting point."""
        return self._values[name] if self._is_in_run(self._values.get(name)) else None

    def _is_in_run(self, saved: Any) -> bool:
        if self._run is None or not isinstance(saved, str | os.PathLike):
            return False
        path = Path(os.path.realpath(os.path.expanduser(saved)))  # noqa: PTH111
        return any(path.is_relative_to((self._run / name).resolve()) for name in ("final", "best", "checkpoints"))


def _normalised(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values as a run records them. A bad one stays, to be refused with its line if used."""
    stated = {name: value for name, value in values.items() if name in TrainOptions.model_fields and value is not None}
    with suppress(ValidationError):
        checked = TrainOptions(**{"data": "unstated"} | stated)
        return checked.model_dump(exclude_unset=True, exclude=None if "data" in stated else {"data"})
    return stated


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def _absolute(names: Any) -> list[str]:
    return [os.path.realpath(str(name)) for name in _as_list(names)]


def _is_gone(names: Any) -> bool:
    """Whether a recorded path names nothing now, as when the project has moved."""
    absolute = [str(name) for name in _as_list(names) if Path(str(name)).is_absolute()]
    paths = [re.sub(r"(?<=dataset_info\.json):.*", "", name) for name in absolute]
    return not all(Path(name).exists() or Path(f"{name}.idx").exists() or glob.glob(name) for name in paths)  # noqa: PTH207
