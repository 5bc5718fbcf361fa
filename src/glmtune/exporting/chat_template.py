"""Write an export's chat template: the model's own, behind Jinja that prepares a chat as training did."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.template import Template
from glmtune.core.chat.tools import HERMES_OFFER
from glmtune.core.chat.usage import PromptSettings
from glmtune.tokenization.jinja.renderer import source_of
from glmtune.tokenization.jinja.template import JinjaTemplate

# Rendering strips each snippet's last newline. The first two mirror `Conversation.framed`.
_PROMPT_PREFIX = """\
{%- set framed = namespace(messages=[], prefix=TEXT) %}
{%- for message in messages %}
    {%- if message.role == 'user' and message.content is string %}
        {%- set framed.messages = framed.messages + [dict(message, content=framed.prefix ~ message.content)] %}
        {%- set framed.prefix = '' %}
    {%- else %}
        {%- set framed.messages = framed.messages + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = framed.messages %}
"""
_SYSTEM = """\
{%- set trained_system = TEXT %}
{%- if 'system' not in messages | map(attribute='role') | list %}
    {%- set messages = [{'role': 'system', 'content': trained_system}] + messages | list %}
{%- elif messages[0].role == 'system' and messages[0] | length > 2 and not messages[0].content %}
    {%- set messages = [dict(messages[0], content=trained_system)] + messages[1:] | list %}
{%- endif %}
"""
# Clients send tools in either form, and the model has seen only one.
_OFFERED = """\
{%- set offered = namespace(tools=[]) %}
{%- for tool in tools or [] %}
    {%- set offered.tools = offered.tools + [TOOL] %}
{%- endfor %}
"""
_AS_TRAINED = {
    "bare": "tool.function if tool.function is defined else tool",
    "typed": "tool if tool.type is defined else {'type': 'function', 'function': tool}",
}
# Mirrors `as_text` in core/chat/tools.py.
_HERMES = r"""{%- if offered.tools %}
    {%- set listed = namespace(lines=[]) %}
    {%- for tool in offered.tools %}
        {%- set listed.lines = listed.lines + [tool | tojson] %}
    {%- endfor %}
    {%- set offer = OFFER_START ~ listed.lines | join('\n') ~ OFFER_END %}
    {%- set has_system = messages[0].role == 'system' %}
    {%- set own = messages[0].content ~ '\n' if has_system and messages[0].content else '' %}
    {%- set messages = [{'role': OFFER_ROLE, 'content': own ~ offer}] + messages[1 if has_system else 0:] | list %}
{%- endif %}
{%- set as_text = namespace(messages=[], joins=false, parts=[]) %}
{%- for message in messages %}
    {%- set is_result = message.role in ['tool', 'observation'] %}
    {%- set as_text.parts = [message.content] if message.content else [] %}
    {%- for call in message.tool_calls or [] %}
        {%- set called = call.function if call.function is defined else call %}
        {%- set given = called.arguments if called.arguments is string else (called.arguments or {}) | tojson %}
        {%- set written = '{"name": ' ~ called.name | tojson ~ ', "arguments": ' ~ given ~ '}' %}
        {%- set as_text.parts = as_text.parts + ['<tool_call>\n' ~ written ~ '\n</tool_call>'] %}
    {%- endfor %}
    {%- if is_result %}
        {%- set result = message.content if message.content is string else message.content | tojson %}
        {%- set as_text.parts = ['<tool_response>\n' ~ result ~ '\n</tool_response>'] %}
    {%- endif %}
    {%- if as_text.joins and (is_result or message.role == 'user') %}
        {%- set joined = ([as_text.messages[-1].content] + as_text.parts) | join('\n') %}
        {%- set as_text.messages = as_text.messages[:-1] + [{'role': 'user', 'content': joined}] %}
    {%- elif is_result or message.tool_calls %}
        {%- set turn = dict(message, role='user' if is_result else message.role, content=as_text.parts | join('\n')) %}
        {%- set as_text.messages = as_text.messages + [turn] %}
    {%- else %}
        {%- set as_text.messages = as_text.messages + [message] %}
    {%- endif %}
    {%- set as_text.joins = is_result or (loop.first and offered.tools and message.role == 'user') %}
{%- endfor %}
{%- set messages = as_text.messages %}
"""
# GLM's templates silently drop OpenAI's tools, calls and results.
_TOOLS_ON_A_MESSAGE = """\
{%- if offered.tools and messages[0].role == 'system' %}
    {%- set messages = [dict(messages[0], tools=offered.tools)] + messages[1:] | list %}
{%- elif offered.tools %}
    {%- set messages = [{'role': 'system', 'content': '', 'tools': offered.tools}] + messages | list %}
{%- endif %}
"""
_AS_METADATA = r"""{%- set as_turns = namespace(messages=[]) %}
{%- for message in messages %}
    {%- if message.role == 'tool' %}
        {%- set as_turns.messages = as_turns.messages + [dict(message, role='observation')] %}
    {%- elif not message.tool_calls or (message.content or '') | trim %}
        {%- set as_turns.messages = as_turns.messages + [message] %}
    {%- endif %}
    {%- for call in message.tool_calls or [] %}
        {%- set called = call.function if call.function is defined else call %}
        {%- set given = called.arguments if called.arguments is string else write_call(called.arguments or {}) %}
        {%- set turn = {'role': 'assistant', 'metadata': called.name, 'content': given} %}
        {%- set as_turns.messages = as_turns.messages + [turn] %}
    {%- endfor %}
{%- endfor %}
{%- set messages = as_turns.messages %}
"""
_JSON_CALL = "{%- macro write_call(arguments) %}{{- arguments | tojson }}{%- endmacro %}\n"
_PYTHON_CALL = r"""{%- macro write_call(arguments) %}
    {{- '```python\ntool_call(' }}
    {%- for name, value in arguments.items() %}
        {{- name ~ '=' ~ ([value] | string)[1:-1] ~ ('' if loop.last else ', ') }}
    {%- endfor %}
    {{- ')\n```' }}
{%- endmacro %}
"""


class PromptDefaults(NamedTuple):
    """What training added to each record."""

    system: str | None
    prompt_prefix: str | None
    usage: PromptSettings


def write_chat_template(folder: Path, template: Template, framing: PromptDefaults) -> None:
    """Rewrite the chat template in `folder` so that it adds what training added."""
    path = folder / "chat_template.jinja"
    own = source_of(template.tokenizer) if isinstance(template, JinjaTemplate) else path.read_text(encoding="utf-8")
    path.write_text(framing_code(template, framing) + own, encoding="utf-8", newline="\n")
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)  # `own` includes the one for tools.


def framing_code(template: Template, framing: PromptDefaults) -> str:
    """Return the Jinja that goes in front of the model's own template."""
    defaults = "".join(
        f"{{%- set {name} = {name} if {name} is defined else {_literal(value)} %}}\n"
        for name, value in trained_kwargs(template, framing.usage).items()
    )
    system, prefix = (
        code.replace("TEXT", _literal(text)) if text else ""
        for code, text in ((_SYSTEM, framing.system), (_PROMPT_PREFIX, framing.prompt_prefix))
    )
    return defaults + system + _tool_support(template, framing.usage) + prefix


def trained_kwargs(template: Template, usage: PromptSettings) -> dict[str, Any]:
    """Return the template arguments, such as the thinking switch, that all training records had."""
    if not isinstance(template, JinjaTemplate):
        return {}
    kwargs = template.writer.kwargs(usage.applied_to(Conversation(())))
    return {
        name: value for name, value in kwargs.items() if name.isidentifier() and template.writer.renderer.mentions(name)
    }


def writes_tools_as_text(template: Template, usage: PromptSettings) -> bool:
    return not template.has_tool_format and usage.tools != "none"


def _tool_support(template: Template, usage: PromptSettings) -> str:
    """Return Jinja that converts OpenAI's `tools` and `tool_calls` to what the template takes."""
    offered = _OFFERED.replace("TOOL", _AS_TRAINED.get(usage.tools, "tool"))
    if template.name == "chatglm3":
        return offered + _TOOLS_ON_A_MESSAGE + _PYTHON_CALL + _AS_METADATA
    if writes_tools_as_text(template, usage):
        start, end = HERMES_OFFER.format("\0").split("\0")
        role = "user" if isinstance(template, JinjaTemplate) and not template.writer.keeps_system else "system"
        code = _HERMES.replace("OFFER_ROLE", _literal(role)).replace("OFFER_START", _literal(start))
        return offered + code.replace("OFFER_END", _literal(end))
    if isinstance(template, JinjaTemplate) and template.writer.tools.calls == "metadata":
        listing = _OFFERED.replace("TOOL", _AS_TRAINED["typed"]) + _TOOLS_ON_A_MESSAGE
        return listing * (template.writer.tools.tools == "message") + _JSON_CALL + _AS_METADATA
    if isinstance(template, JinjaTemplate) and template.writer.tools.tools and usage.tools in ("bare", "mixed"):
        return _OFFERED.replace("TOOL", _AS_TRAINED["typed"]) + "{%- set tools = offered.tools or tools %}\n"
    return ""


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
