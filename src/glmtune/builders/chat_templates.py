"""Find a chat template that is not simply the model's: one saved with an adapter, or one that LLaMA-Factory names."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from glmtune.core.chat.named_templates import NAMED_TEMPLATES, PREFIX, NamedTemplate
from glmtune.core.chat.template import Template
from glmtune.core.errors import InputError, nearest
from glmtune.core.storage.files import read_json_object, read_text
from glmtune.models.family import Family, TemplateChoice
from glmtune.tokenization.jinja.renderer import NEXT_QUESTION, QUESTION, REPLY
from glmtune.tokenization.jinja.template import JinjaTemplate

log = logging.getLogger(__name__)

TEMPLATE_FILE = "chat_template.jinja"


def adapter_template(adapter: Path, family: Family, wanted: str) -> str | None:
    """Return the adapter's Jinja source, unless `--template` (`wanted`) rules it out."""
    path, source = _template_in(adapter)
    if not source:
        return None
    is_the_models = source.strip() == (_template_in(family.tokenizer_path.parent)[1] or "").strip()
    is_wanted = wanted in ("auto", "tokenizer", "glm4") or wanted.startswith(PREFIX)
    is_used = is_wanted and "tokenizer" in family.template_names
    if is_used and wanted.startswith(PREFIX):
        return source  # The name decides whether it is used.
    if is_used and not is_the_models:
        log.info("Using the adapter's own chat template, %s, instead of the model's.", path)
    elif not is_the_models:
        why = "this model's format is built in" if is_wanted else f"--template is {wanted}"
        log.warning("The adapter's own chat template, %s, is not used, because %s.", path, why)
    return source if is_used else None


def default_system(template: str) -> str | None:
    """The system prompt that goes with a `--template`."""
    return _named(template).system if template.startswith(PREFIX) else None


def named_template(family: Family, choice: TemplateChoice, has_system: bool) -> Template:
    """Return the template for `--template llamafactory:NAME`.

    It is the model's own, which knows tools and reasoning, if that writes a chat as the name does. Otherwise it is the
    named format, unless the model lacks that format's tokens. `has_system` says that every chat has a system prompt.
    """
    named, name = _named(choice.name), choice.name.removeprefix(PREFIX)
    own = family.template(replace(choice, name=name if name in family.template_names and not choice.source else "auto"))
    instead = "the model's own template" if own.name != "plain" else "--template plain, as the model has no template"
    if not isinstance(own, JinjaTemplate):
        if own.name != name:
            log.warning("The template %s is not for %s, whose own format is used.", name, family.folder.name)
        return own
    if lacking := [marker for marker in named.markers if marker not in own.tokenizer.get_added_vocab()]:
        log.warning(
            "The template %s is for another model: this one has no token %s. Using %s.", name, lacking[0], instead
        )
    elif not named.format:
        level = logging.INFO if named.markers and own.name != "plain" else logging.WARNING
        log.log(level, "glmtune has no copy of the template %s or its system prompt. Using %s.", name, instead)
    elif own.tokenizer.chat_template == named.format.jinja():  # A model that was trained with it.
        own.name = choice.name
    elif not (own.markers if named.reasons else _writes_alike(own, named.format.jinja(), has_system)):
        if own.name != "plain":
            log.warning("The template %s differs from the model's own, and is used as LLaMA-Factory would.", name)
        own = family.template(replace(choice, name="tokenizer", source=named.format.jinja()))
        own.name = choice.name
    return own


def _named(template: str) -> NamedTemplate:
    if (name := template.removeprefix(PREFIX)) not in NAMED_TEMPLATES:
        match = nearest(name, NAMED_TEMPLATES)
        remedy = f"Did you mean {PREFIX}{match}?" if match else "Leave it out, for the model's own."
        raise InputError(f"--template {template}: LLaMA-Factory has no such template.", remedy)
    return NAMED_TEMPLATES[name]


def _writes_alike(own: JinjaTemplate, source: str, has_system: bool) -> bool:
    named = partial(own.tokenizer.apply_chat_template, chat_template=source, tokenize=False)
    system = [{"role": "system", "content": "Sample rules"}]
    for start in [system] if has_system else [system, []]:
        for chat, is_prompt in (([*start, QUESTION, REPLY], False), ([*start, QUESTION, REPLY, NEXT_QUESTION], True)):
            if own.writer.renderer.attempt(chat, is_prompt) != named(chat, add_generation_prompt=is_prompt):
                return False
    return True


def _template_in(folder: Path) -> tuple[Path, str | None]:
    if (path := folder / TEMPLATE_FILE).is_file():
        return path, read_text(path).replace("\r\n", "\n")
    path = folder / "tokenizer_config.json"
    source = read_json_object(path).get("chat_template") if path.is_file() else None
    return path, source if isinstance(source, str) else None
