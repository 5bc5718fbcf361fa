"""What every command opens first: the model's folder, the adapter, the template and the length limit."""

import logging
import shutil
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from glmtune.builders.chat_templates import TEMPLATE_FILE, adapter_template, default_system, named_template
from glmtune.core.chat.columns import TrainedColumns
from glmtune.core.chat.conversation import Conversation, Message
from glmtune.core.chat.named_templates import PREFIX
from glmtune.core.chat.reasoning import ThinkingMode
from glmtune.core.chat.usage import PromptSettings
from glmtune.core.config.options import DecodingOptions, MethodName, ModelOptions, PrepareOptions, TrainOptions, flag
from glmtune.core.config.options.data import DataOptions, FileOptions
from glmtune.core.errors import BadRecord, InputError, nearest
from glmtune.core.example import Example
from glmtune.core.hub_names import HubName
from glmtune.core.plan import Plan
from glmtune.core.storage.manifest import Manifest
from glmtune.data.preprocessing.long_records import Clipper
from glmtune.data.preprocessing.truncation import shorten
from glmtune.hubs.choice import chosen_hub
from glmtune.methods.adapter import Adapter, read_adapter
from glmtune.methods.tuned import TunedModel
from glmtune.models.family import Family, TemplateChoice
from glmtune.models.loading.folder_kinds import no_model
from glmtune.models.loading.hub import adapter_folder
from glmtune.models.loading.placement import Placement
from glmtune.models.registry import open_family
from glmtune.planning.job import Job
from glmtune.weights.quantization.releases import RELEASE_FORMATS

log = logging.getLogger(__name__)

_DEFAULT_MAX_LENGTH = 2048


class PromptTooLong(InputError):
    """What cannot be cut from a prompt, such as its tools, is over the limit."""


class ModelSetup:
    """A model's folder and adapter, opened without reading its weights or its tokenizer."""

    def __init__(self, options: ModelOptions, commit: str | None = None, tokenizer_commit: str | None = None) -> None:
        """The commits are the hub revisions that a resumed run began with."""
        adapter = read_adapter(adapter_folder(options.adapter, options.hub)) if options.adapter else None
        self.family = family = _open_family(options, adapter, commit, tokenizer_commit)
        self.adapter = adapter.for_family(family) if adapter else None
        self.quantization = _quantization(options, family, adapter)
        architecture = family.architecture
        self.position_limit = architecture.limit.tokens if architecture.limit else None
        defaults = (_DEFAULT_MAX_LENGTH, architecture.trained_length, self.position_limit)
        self.max_length = options.max_length or min(length for length in defaults if length and length > 0)

    @property
    def fingerprint(self) -> str:
        """Identifies the weights of the model and its adapter."""
        return "+".join(each.fingerprint for each in (self.family.folder, self.adapter) if each)

    def job(self, **work: Any) -> Job:
        return Job(self.family, self.adapter, self.quantization, **work)


class Setup(ModelSetup):
    """A `ModelSetup` with the tokenizer, the chat template and the prompt settings. It reads no weights."""

    def __init__(self, options: ModelOptions, today: date | None = None, model: ModelSetup | None = None) -> None:
        """Pass `model` if it is open already."""
        vars(self).update(vars(model or ModelSetup(options)))
        family, adapter = self.family, self.adapter

        # A result is used with the framing that it was trained with.
        trained = (adapter.manifest if adapter else None) or family.folder.manifest
        template = trained.template if trained and options.template == "auto" else options.template
        self._own_template = adapter_template(adapter.folder, family, options.template) if adapter else None
        self.system = _or_trained(options.system, "system", trained)
        if options.system is None and not self.system and not (trained and trained.template == template):
            self.system = (adapter.system if adapter else None) or default_system(template)
        mask_token = options.mask_token or (trained.mask_token if trained else None)
        choice = TemplateChoice(template, today or date.today(), mask_token, self._own_template)
        if template.startswith(PREFIX):
            self.template = named_template(family, choice, has_system=bool(self.system))
        else:
            choice = replace(choice, name="tokenizer") if self._own_template else choice
            self._check_template_name(choice.name)
            self.template = family.template(choice)
        if options.allow_special_tokens:
            self.template.allow_special_tokens()
        self.template.learns_turn_end = isinstance(options, DataOptions) and options.train_on_turn_end
        self._resolve_thinking(options, trained)
        self._check_biased_tokens(options)
        self._recall_data(options, None if isinstance(options, TrainOptions | PrepareOptions) else trained)
        if options.mask_token and not self.template.mask_token:
            log.warning("--mask-token is for GLM-10B, so it has no effect here.")
        self.prompt_prefix = _or_trained(options.prompt_prefix, "prompt_prefix", trained)
        if self.system:
            self._check_takes_system()
        for name, now in (("template", self.template.name), ("mask_token", self.template.mask_token)):
            if trained and getattr(trained, name) != now:
                log.warning("It was trained with %s %s, and now gets %s.", flag(name), getattr(trained, name), now)

    def manifest(self, method: MethodName, usage: PromptSettings | None = None) -> Manifest:
        """What a saved result records about its training. `usage` is how the training data used the template."""
        folder = self.family.folder
        tokenizer = self.family.tokenizer_path
        return Manifest(
            method=method,
            template=self.template.name,
            system=self.system,
            prompt_prefix=self.prompt_prefix,
            mask_token=self.template.mask_token,
            thinking=self.thinking,
            usage=usage.after(self.usage) if usage else self.usage,
            columns=self.columns or TrainedColumns(),
            labels=self.labels,
            max_length=self._trained_length,
            base_model=folder.name,
            base_revision=folder.revision,
            base_hub=folder.hub if folder.revision else None,
            base_shape=self.family.architecture.shape,
            base_fingerprint=folder.fingerprint,
            base_release=self.family.architecture.release,
            base_quantization=self.quantization,
            base_tokenizer=None if tokenizer.parent == folder.path else str(tokenizer.absolute()),
            base_attention_heads=folder.attention_heads,
        )

    def frame(self, conversation: Conversation) -> Conversation:
        """Give a conversation the system prompt, prompt prefix and template settings that training used."""
        return self.usage.applied_to(conversation.framed(self.system, self.prompt_prefix))

    def save(self, model: TunedModel, folder: Path) -> None:
        """Write the weights, with a whole model's licence, and any chat template that came with `--adapter`."""
        model.save(self.template, folder)
        for licence in self.family.folder.licence_files if (folder / "config.json").exists() else []:
            shutil.copyfile(licence, folder / licence.name)
        if self._own_template:
            (folder / TEMPLATE_FILE).write_text(self._own_template, encoding="utf-8", newline="\n")

    def load(self, plan: Plan, placement: Placement | None = None) -> TunedModel:
        """Load the model with its adapter, to evaluate or generate with."""
        if self.adapter:
            self.adapter.warn_of_other_weights(self.family)
        return TunedModel(self.family, self.job().method(), plan, self.quantization, placement=placement).load()

    def prompt_limit(self, max_new_tokens: int) -> int:
        """The most tokens that a prompt may have."""
        if self.position_limit and self.template.position_step[0]:  # The reply counts on in the prompt's positions.
            return min(self.max_length, self.position_limit - min(max_new_tokens, self.position_limit // 2))
        return self.max_length

    def prompt(self, conversation: Conversation, max_new_tokens: int) -> tuple[Example, bool]:
        """Tokenize a conversation for generation. Returns the example, and whether it had to be truncated."""
        limit = self.prompt_limit(max_new_tokens)
        conversation = Clipper(self.template, limit).conversation(self.frame(conversation))
        try:
            example = self.template.prompt(conversation)
        except BadRecord as error:
            raise InputError(f"{conversation.origin}: {error}.", "Change it, or try another --template.") from error
        is_long = len(example) > limit
        if is_long:
            fitted = shorten(conversation, self.template.prompt, self.template.split_text, limit)
            if fitted is None:
                raise PromptTooLong(
                    f"{conversation.origin}: the template alone is over {limit} tokens.", "Raise --max-length."
                )
            example = fitted.example
        self.check_examples([example])
        return example, is_long

    def check_examples(self, examples: list[Example]) -> None:
        architecture, model = self.family.architecture, self.family.folder.name
        longest = max(examples, key=lambda example: example.positions_needed)
        if architecture.limit and longest.positions_needed > architecture.limit.tokens:
            raise InputError(
                f"{longest.origin} needs {longest.positions_needed} positions, and {model} has "
                f"{architecture.limit.tokens}: {architecture.limit.reason}.",
                f"Use --max-length {architecture.limit.tokens} or less.",
            )
        if architecture.trained_length and len(longest) > architecture.trained_length > 0:
            made_for = architecture.trained_length
            log.warning("%s has %d tokens; %s was made for %d.", longest.origin, len(longest), model, made_for)
        for example in examples:
            if (highest := int(example.input_ids.max())) >= architecture.vocab_size:
                raise InputError(
                    f"{self.family.tokenizer_path} gives {example.origin} the id {highest}, "
                    f"and {model} has only {architecture.vocab_size} ids.",
                    "Use the tokenizer that belongs to these weights.",
                )

    def _check_biased_tokens(self, options: ModelOptions) -> None:
        size = self.family.architecture.vocab_size
        for pair in options.logit_bias if isinstance(options, DecodingOptions) else list[str]():
            if int(pair.partition("=")[0]) >= size:
                raise InputError(f"--logit-bias {pair}: the model's last token is {size - 1}.", "Correct the id.")

    def _recall_data(self, options: ModelOptions, trained: Manifest | None) -> None:
        """Take what a result remembers of its training data, so that data like it needs no options."""
        self.columns = trained.columns if trained else None
        self.labels = trained.labels if trained else []
        self._trained_length = trained.max_length if trained else None
        if not (trained and isinstance(options, FileOptions)):
            return
        if trained.max_length and not options.max_length:
            self.max_length = max(self.max_length, min(trained.max_length, self.position_limit or trained.max_length))
        if trained.columns.converter and not options.converter:
            log.warning(
                "The run read its data with --converter %s. Give that here too, if this data is like it.",
                trained.columns.converter,
            )

    def _resolve_thinking(self, options: ModelOptions, trained: Manifest | None) -> None:
        """Decide whether the model thinks. Training follows its records; other commands follow the training."""
        is_training, given = isinstance(options, TrainOptions), options.thinking
        self.thinking: ThinkingMode | None = (
            trained.thinking if trained and not is_training and given == "auto" else given
        )
        """How records are read. None leaves thinking to the template."""
        self.usage = trained.usage if trained else PromptSettings()
        if is_training:
            self.usage = PromptSettings(tools=self.usage.tools)
        elif given != "auto":
            wanted = given == "on"
            kwargs = self.usage.template_kwargs.items()
            kept = {
                name: value for name, value in kwargs if self.template.thinking_asked({name: value}) in (None, wanted)
            }
            self.usage = self.usage.model_copy(update={"thinks": wanted, "template_kwargs": kept})
            if not self.template.can_stop_thinking and not (trained and trained.thinking == given):
                log.warning("The chat template has no switch for thinking, so --thinking does not change the prompt.")
        elif self.usage.thinks is not None and self.template.can_stop_thinking:
            log.info("Thinking is %s, as it was in training. See --thinking.", "on" if self.usage.thinks else "off")

    def _check_takes_system(self) -> None:
        try:
            self.template.prompt(self.frame(Conversation((Message("user", "?"),))))
        except BadRecord as error:
            raise InputError(f"--system: {error}.", "Leave it out, or use --prompt-prefix.") from error

    def _check_template_name(self, name: str) -> None:
        names = self.family.template_names
        if name != "auto" and name not in names:
            match = nearest(name, names)
            raise InputError(
                f"--template {name} does not go with {self.family.folder.name}, which takes {' or '.join(names)}.",
                f"Did you mean {match}?" if match else "Leave it out, or choose one of those.",
            )


def _open_family(
    options: ModelOptions, adapter: Adapter | None, commit: str | None, tokenizer_commit: str | None
) -> Family:
    name = options.model or (adapter.base_model if adapter else None)
    if not name:
        raise no_model()
    tokenizer, heads = options.tokenizer, options.num_attention_heads
    if adapter and adapter.manifest and Path(name).resolve() == Path(adapter.manifest.base_model).resolve():
        tokenizer, heads = tokenizer or adapter.manifest.base_tokenizer, heads or adapter.manifest.base_attention_heads
    trained_hub, trained_revision = _origin(adapter) if adapter and name == adapter.base_model else (None, None)
    hub = chosen_hub(options.hub or trained_hub)
    # One hub's commits and tags mean nothing on the other.
    revision = commit or options.revision or (trained_revision if hub == (trained_hub or "huggingface") else None)
    if options.revision and Path(name).exists():
        log.warning("--revision is for a model on the hub, so it has no effect on the folder %s.", name)
    return open_family(name, tokenizer, heads, revision, tokenizer_commit, hub)


def _origin(adapter: Adapter) -> tuple[HubName | None, str | None]:
    """The hub that an adapter's base came from, where that is recorded, and its revision there."""
    if adapter.manifest and adapter.base_revision:
        return adapter.manifest.base_hub or "huggingface", adapter.base_revision
    return None, adapter.base_revision


def _quantization(options: ModelOptions, family: Family, adapter: Adapter | None) -> str | None:
    stored = family.architecture.stored_quantization
    wanted = options.quantize or stored
    if stored in RELEASE_FORMATS and wanted != stored:
        log.info(
            "%s is stored in %s. --quantize %s applies only to the matrices that it makes smaller.",
            *(family.folder.name, stored, wanted),
        )
    elif stored and wanted != stored:
        raise InputError(
            f"--quantize {wanted}: {family.folder.name} is already stored as {stored}.",
            "Leave it out, or start from the full-precision model.",
        )
    if adapter and (adapter.manifest or adapter.base_quantization) and adapter.base_quantization != wanted:
        before, now = (each or "full precision" for each in (adapter.base_quantization, wanted))
        log.warning("The adapter was trained on a base in %s, and this one is in %s. See --quantize.", before, now)
    return wanted


def _or_trained(given: str | None, name: str, trained: Manifest | None) -> str | None:
    if given is None and trained and (remembered := getattr(trained, name)):
        log.info("Using the %s that it was trained with. %s '' leaves it out.", flag(name), flag(name))
        return remembered
    return given or None
