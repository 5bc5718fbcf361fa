"""Open the teacher of a distillation, and check that it reads the student's tokens as the student does."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date
from itertools import zip_longest
from pathlib import Path

from glmtune.builders.setup import ModelSetup, Setup
from glmtune.core.chat.conversation import Conversation, Message
from glmtune.core.chat.template import Template
from glmtune.core.config.options import EvalOptions, ModelOptions, TrainOptions
from glmtune.core.errors import BadRecord, InputError
from glmtune.core.example import Example
from glmtune.core.plan import Plan
from glmtune.core.storage.manifest import read_manifest
from glmtune.engines.teacher import Teacher
from glmtune.hubs.choice import chosen_hub
from glmtune.methods.tuned import TunedModel
from glmtune.models.family import TemplateChoice
from glmtune.models.loading.hub import SMALL_FILES, download

log = logging.getLogger(__name__)

_SAME_TOKENIZER = "Choose a teacher of the student's family, or train on the teacher's replies with --task sft."
_PROBES = ["Hello, world!  It's 12345.67 %\n\n\tdef f(x): return x", " 你好，世界。ＡＢ Naïve café ☕", "UPPER lower"]
_OWN_FLAGS = {"--model": "--teacher", "--adapter": "--teacher", "--quantize": "--teacher-quantize"}


class TeacherSetup:
    """A teacher's folder and adapter, opened without reading its weights."""

    def __init__(self, options: TrainOptions | EvalOptions, commit: str | None = None) -> None:
        """`commit` is the hub revision that a resumed run began with."""
        if not options.teacher:
            raise InputError("--task distill needs a --teacher.", "Give a hub name, or a model's or adapter's folder.")
        name, folder = options.teacher, Path(options.teacher)
        is_local = folder.exists()
        if not is_local:
            folder = download("--teacher", name, SMALL_FILES, commit, chosen_hub(options.hub))
        kind = "adapter" if _holds_an_adapter(folder) else "model"
        own = ModelOptions.model_validate({kind: name, "quantize": options.teacher_quantize, "hub": options.hub})
        with _naming_the_teacher(name):
            model = ModelSetup(own, commit)
            if options.tokenizer and not model.family.has_tokenizer:
                model = ModelSetup(own.model_copy(update={"tokenizer": options.tokenizer}), commit)
        self._model, self._given, self.job = model, name, model.job()
        self.name = str(folder.resolve()) if is_local else name
        self.commit = None if model.adapter else model.family.folder.commit

    @property
    def fingerprint(self) -> str:
        return self._model.fingerprint

    def check_tokenizer(self, student: Setup) -> None:
        """Refuse a teacher whose ids mean other tokens, or that cuts a text elsewhere."""
        family, ours = self._model.family, student.template
        if family.architecture.has_bidirectional_prompt != student.family.architecture.has_bidirectional_prompt:
            raise InputError(
                f"--teacher {self._given} and the student see a prompt differently: only one sees it in both "
                "directions.",
                _SAME_TOKENIZER,
            )
        with _naming_the_teacher(self._given):
            theirs = family.template(TemplateChoice("auto", date.today(), ours.mask_token))
        if difference := _first_difference(theirs, ours):
            raise InputError(f"--teacher {self._given} has another tokenizer: {difference}.", _SAME_TOKENIZER)
        question = Conversation((Message("user", "?"),))
        with suppress(BadRecord):
            if theirs.prompt(question).input_ids.tolist() != ours.prompt(question).input_ids.tolist():
                log.warning("The teacher has another chat template. It is given the student's, which may mislead it.")

    def check_length(self, example: Example) -> None:
        """Refuse the longest example, if it needs more positions than the teacher has."""
        architecture = self._model.family.architecture
        if (limit := architecture.limit) and example.positions_needed > limit.tokens:
            raise InputError(
                f"{example.origin} needs {example.positions_needed} positions, and the teacher has {limit.tokens}: "
                f"{limit.reason}.",
                f"Use --max-length {limit.tokens} or less.",
            )
        if architecture.trained_length and len(example) > architecture.trained_length > 0:
            made_for = architecture.trained_length
            log.warning("%s has %d tokens; the teacher was made for %d.", example.origin, len(example), made_for)

    def load(self, plan: Plan) -> Teacher:
        """`plan` is the student's. Every process has a whole teacher of its own."""
        model = self._model
        with _naming_the_teacher(self._given):
            if model.adapter:
                model.adapter.warn_of_other_weights(model.family)
            return Teacher(TunedModel(model.family, self.job.method(), plan.for_teacher(), model.quantization).load())


def _holds_an_adapter(folder: Path) -> bool:
    manifest = read_manifest(folder) if folder.is_dir() else None
    return (folder / "adapter_config.json").is_file() or bool(manifest and manifest.method in ("lora", "ptuning"))


def _first_difference(teacher: Template, student: Template) -> str | None:
    def shown(name: str) -> str:
        return repr(name[:40]) if name else "unused"

    for token, (theirs, ours) in enumerate(zip_longest(teacher.token_names(), student.token_names(), fillvalue="")):
        if theirs != ours:
            return f"id {token} is {shown(theirs)} there, and {shown(ours)} for the student"
    for text, their_ids, our_ids in zip(
        _PROBES, *(each.encode_texts(_PROBES) for each in (teacher, student)), strict=True
    ):
        if their_ids != our_ids:
            return f"it has the same tokens, but cuts {text!r} into {their_ids}, and the student's into {our_ids}"
    return None


@contextmanager
def _naming_the_teacher(name: str) -> Iterator[None]:
    """The code that opens a model speaks of the student's flags."""
    try:
        yield
    except InputError as error:
        message = str(error)
        for usual, own in _OWN_FLAGS.items():
            message = message.replace(f"{usual} ", f"{own} ")
        raise InputError(message if message.startswith("--teacher") else f"--teacher {name}: {message}") from error
