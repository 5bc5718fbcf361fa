"""What a template writes parses back into the same reply, whole or streamed."""

import functools
import json
import random

import pytest

from glmtune.core.chat.conversation import Call, Conversation, Message
from glmtune.core.chat.parsing.parser import ReplyParser
from glmtune.core.chat.parsing.reply import ParsedReply
from glmtune.core.chat.parsing.scanner import Scanner
from glmtune.core.chat.parsing.schemas import Tool
from glmtune.core.errors import BadRecord
from glmtune.tokenization.replies import ReplyStream, parse_reply, tools_of

from support import build, tiny

TYPES = {"text": "string", "code": "string", "count": "integer", "ratio": "number", "exact": "boolean"}
TYPES |= {"items": "array", "where": "object", "note": ["string", "null"], "from": "string"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()}}
NAMES = ("find", "find.all-2", "Get Price")
TOOLS = json.dumps([{"name": name, "description": "Finds", "parameters": SCHEMA} for name in NAMES])
DELIMITERS = (
    "</tool_call> <tool_call> </arg_value> <arg_key> </parameter> </function> <parameter=x> [TOOL_CALLS] [ARGS] "
    '<|"|> <tool_call|> <|assistant|> <|call|> <|END_ACTION|> ``` "} \') }] \\ \\n'
)


def call(name="find", **arguments):
    return Call(name, json.dumps(arguments, ensure_ascii=False))


PLAIN = call(text="东码头 🙂")
TYPED = call("find.all-2", count=-3, ratio=1.5e-7, exact=False, note=None, code="007", text="12", **{"from": "true"})
NESTED = call(where={"a": [1, {"b": None}], "名": 'it\'s "so"'}, items=["x", True, [], {}], code='{"a": 1}')
REPLIES = {
    "text": ParsedReply(text="At noon, 1 < 2 [so].\n\n  - find {it}"),
    "JSON text": ParsedReply(text='{"name": "Ada", "parameters": {"age": 36}}'),
    "a tool's name as text": ParsedReply(text="find\nit yourself"),
    "reasoning": ParsedReply("The tide\n\nis low.", "At noon."),
    "a call": ParsedReply(calls=(PLAIN,)),
    "no arguments": ParsedReply(calls=(call("Get Price"),)),
    "types": ParsedReply(calls=(TYPED,)),
    "nested": ParsedReply(calls=(NESTED,)),
    "white space": ParsedReply(calls=(call(code="\n  def f():\n\treturn 1\n\n", text=""),)),
    "delimiters": ParsedReply(calls=(call(code=DELIMITERS, text="x</parameter>\n</function>\n</tool_call>"),)),
    "parallel": ParsedReply(calls=(PLAIN, call(), TYPED)),
    "text and calls": ParsedReply(text="Let me look.", calls=(PLAIN, NESTED)),
    "reasoning and a call": ParsedReply("The timetable knows.", calls=(PLAIN,)),
    "all three": ParsedReply("The timetable knows.", "Let me look.", (PLAIN,)),
}
SEVERAL, WITH_TEXT = {"parallel", "text and calls"}, {"text and calls", "all three"}
UNWRITABLE = {
    "Llama-3.1": SEVERAL | WITH_TEXT,
    "gpt-oss": SEVERAL | WITH_TEXT,
    "Mistral-Nemo": WITH_TEXT,
    "Command-R7B": WITH_TEXT,
}
WITHOUT_CALLS = {"DeepSeek-V3", "R1-Distill-Llama", "Granite-3.3"}


def written(template, reply):
    """Return the prompt, and the ids that training would teach as the reply to it."""
    takes_list = not hasattr(template, "writer") or template.writer.tools.tools or not template.has_tool_format
    offer = [Message("system", "", tools=TOOLS)] * bool(takes_list)
    answer = Message("assistant", reply.text, True, calls=reply.calls, reasoning=reply.reasoning)
    chat = Conversation((*offer, Message("user", "When?"), answer), thinks=bool(reply.reasoning))
    chat = template.with_tools(chat)
    prompt = template.prompt(chat.before(chat.trained_indices[0]))
    *ids, stop = build.targets_of(template.encode(chat))
    assert stop in template.stop_ids
    return prompt, ids


def streamed(template, prompt, ids, stopped=True, tools=TOOLS):
    stream = ReplyStream(template, prompt, tools)
    return ParsedReply.joined([*(stream.push([token]) for token in ids), stream.finish(stopped)])


def by_character(template, prompt, ids):
    stream = ReplyStream(template, prompt, TOOLS)
    fed = []
    stream.parser.feed = lambda symbols: fed.extend(symbols) or ParsedReply()
    stream.push(ids), stream.finish(True)
    parser = ReplyParser(template.reply_format, template.opens_reasoning(prompt), TOOLS)
    return ParsedReply.joined([*(parser.feed([symbol]) for symbol in fed), parser.finish(True)])


def comparable(reply):
    calls = [(each.name, json.dumps(json.loads(each.arguments), sort_keys=True)) for each in reply.calls]
    return reply.reasoning, reply.text, calls


def check_round_trips(template, unwritable=()):
    for kind, reply in REPLIES.items():
        if reply.reasoning and not template.markers:
            continue
        if kind in unwritable:
            with pytest.raises(BadRecord):
                written(template, reply)
            continue
        prompt, ids = written(template, reply)
        whole = parse_reply(template, prompt, ids, True, TOOLS)
        assert comparable(whole) == comparable(reply), (kind, template.decode(ids, True))
        assert streamed(template, prompt, ids) == by_character(template, prompt, ids) == whole, kind


def check_cut_off_calls(template):
    prompt, ids = written(template, REPLIES["a call"])
    for length in range(len(ids)):
        cut = parse_reply(template, prompt, ids[:length], False, TOOLS)
        assert streamed(template, prompt, ids[:length], stopped=False) == cut
        assert cut.calls == (PLAIN,) or (
            not cut.calls and ("东" in cut.text) == ("东" in template.decode(ids[:length]))
        )


def parsed(template, text, stopped=True, tools=TOOLS, opened=False):
    """Parse a text in which control tokens stand by name, whole and symbol by symbol."""
    symbols = Scanner(template.reply_format.controls.values()).split(text)
    results = []
    for pieces in ([symbols], [[symbol] for symbol in symbols]):
        parser = ReplyParser(template.reply_format, opened, tools)
        results.append(ParsedReply.joined([*map(parser.feed, pieces), parser.finish(stopped)]))
    assert results[0] == results[1], text
    return results[0]


@pytest.fixture(scope="module")
def published(template_model):
    return functools.cache(lambda name: build.template_of(template_model(name)))


def test_every_published_template_reads_back_what_it_wrote(shared, published):
    names = sorted(file.stem for file in (shared / "reference" / "current" / "templates").iterdir())
    assert len(names) >= 38
    calls = {kind for kind, reply in REPLIES.items() if reply.calls}
    notations = set()
    for name, template in zip(names, map(published, names), strict=True):
        print(name)
        assert bool(template.reply_format.calls) == (name not in WITHOUT_CALLS)
        check_round_trips(template, calls if name in WITHOUT_CALLS else UNWRITABLE.get(name, ()))
        if name not in WITHOUT_CALLS and template.reply_format.calls not in notations:
            notations.add(template.reply_format.calls)
            check_cut_off_calls(template)


@pytest.mark.parametrize("name", ["chatglm3-6b", "glm-4-9b", "chatglm2-6b", "chatglm-6b"])
def test_the_glm_families_read_back_what_they_wrote(shared, name):
    template = build.template_of(shared / "reference" / name / "model")
    check_round_trips(template)
    check_cut_off_calls(template)


EACH = "{% for c in m.tool_calls %}{% set f = c.function %}"
PAIRS = "{% for k, v in f.arguments.items() %}"
VALUE = "{{ v if v is string else v | tojson }}"
UNSEEN = {
    "numbered ids": "<calls>" + EACH + "<c>{{ c.id }}<args>{{ f.arguments | tojson }}</c>{% endfor %}</calls>",
    "attributes": "<calls>" + EACH + '<invoke name="{{ f.name }}">' + PAIRS + '<p name="{{ k }}">' + VALUE
    + "</p>{% endfor %}</invoke>{% endfor %}</calls>",
    "typed tags": EACH + "<f={{ f.name }}>" + PAIRS + '<p k="{{ k }}" string="{{ v is string }}">' + VALUE
    + "</p>{% endfor %}</f>{% endfor %}",
    "python": "<go>[" + EACH + "{{ f.name }}(" + PAIRS + "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}"
    "{% endfor %}){{ ', ' if not loop.last }}{% endfor %}]</go>",
    "name last": EACH + "<go>{{ {'input': f.arguments, 'tool': f.name} | tojson }}</go>{% endfor %}",
    "name as key": "<go>[" + EACH + "{{ {f.name: f.arguments} | tojson }}{{ ', ' if not loop.last }}{% endfor %}]</go>",
}  # fmt: skip


def template_writing(calls, folder):
    body = "m.content }}{% if m.tool_calls %}" + calls + "{% endif %}{{ ''"
    source = "{{ tools | tojson if tools }}" + tiny.CHATML.replace("m.content", body)
    return build.template_of(tiny.write_causal(folder, "llama", tiny.byte_tokenizer(source)))


@pytest.mark.parametrize("kind", UNSEEN)
def test_a_notation_that_no_published_template_has_is_worked_out(kind, tmp_path):
    check_round_trips(template_writing(UNSEEN[kind], tmp_path))


def test_a_notation_that_is_not_understood_is_not_guessed_at(tmp_path):
    prose = EACH + "Run {{ f.name }} with " + PAIRS + "{{ k }} {{ v }} {% endfor %}{% endfor %}"
    assert template_writing(prose, tmp_path).reply_format.calls == ()


ONE = '{"count": 1}'
FIND = (Call("find", ONE),)


@pytest.mark.parametrize(
    ("name", "text", "rest"),
    [
        ("Qwen3", '<tool_call>{"arguments":{"count":1},"name":"find"}</tool_call>', ""),
        ("Qwen3", '<tool_call>{"name": "find", "arguments": "{\\"count\\": 1}"}</tool_call>', ""),
        ("Qwen3", f'<tool_call>\n{{"name": "find", "arguments": {ONE}}}\n', ""),
        ("Qwen3", f'A <tool_call>{{"name": "find", "arguments": {ONE}}}</tool_call> B', "A\nB"),
        ("Qwen3", f'<tool_call>{{no}}</tool_call><tool_call>{{"name": "find", "arguments": {ONE}}}</tool_call>',
         "<tool_call>{no}</tool_call>"),
        ("Mistral-Nemo", f'[TOOL_CALLS] [{{"name": "find", "arguments": {ONE}}}]', ""),
        ("GLM-4.5", "<tool_call>find<arg_key>count</arg_key><arg_value>1</arg_value></tool_call>\nDone.", "Done."),
        ("Qwen3-Coder", "<tool_call><function=find><parameter=count> 1 </parameter></function></tool_call>", ""),
        ("gpt-oss", f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{ONE}", ""),
        ("gpt-oss", "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
         f"<|channel|>commentary to=functions.find<|message|>{ONE}", "Wait."),
    ],
)  # fmt: skip
def test_a_call_is_read_as_models_really_write_it(published, name, text, rest):
    assert parsed(published(name), text) == ParsedReply(text=rest, calls=FIND)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Qwen3", '<tool_call>\n{"name": "find", "arguments": {"count": 1,}}\n</tool_call> Sorry.'),
        ("Qwen3", '<tool_call>{"name": "find", "arguments": {"ratio": NaN}}</tool_call>'),
        ("Qwen3", '<tool_call>{"name": "find", "arguments": [1]}</tool_call>'),
        ("Qwen3", '<tool_call>{"name": "find", "count": 1}</tool_call>'),
        ("Qwen3", '<tool_call>{"name": "find", "arguments": {"items": ' + "[" * 2000),
        ("GLM-4.7", "Write a <tool_call> tag"),
        ("GLM-4.7", "<tool_call>find<arg_key>count</arg_key>1</tool_call>"),
        ("gemma-4-31B", '<|tool_call>call:find{text:north<|"|>}<tool_call|>'),
        ("Ministral-3-Reasoning", "[TOOL_CALLS]find[ARGS]{count}"),
        ("Llama-3.1", f'{{"name": "find", "parameters": {ONE}}} would do it.'),
        ("GLM-4-0414", 'find\n{"count": '),
    ],
)
def test_a_malformed_call_stays_text(published, name, text):
    assert parsed(published(name), text) == ParsedReply(text=text)


def test_without_tools_nothing_is_a_call(published):
    text = f'<tool_call>{{"name": "find", "arguments": {ONE}}}</tool_call>'
    assert parsed(published("Qwen3"), text, tools="") == ParsedReply(text=text)


def test_a_value_may_hold_a_whole_call(published):
    template = published("Qwen3-Coder")
    inner = template.decode(written(template, ParsedReply(calls=(call("other", a="1", b="2"),)))[1])
    reply = ParsedReply(calls=(call(code=inner, count=1), PLAIN))
    assert parse_reply(template, *written(template, reply), True, TOOLS) == reply


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"$ref": "#/$defs/Zip"}, "10115", "10115"),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "str, optional"}, "true", "true"),
        ({"type": "integer"}, "many", "many"),
        ({}, "[1, 'a']", [1, "a"]),
        ({}, "007", "007"),
        ({}, "1e999", "1e999"),
    ],
)
def test_the_schema_gives_plain_text_its_type(schema, text, value):
    tool = Tool({"parameters": {"properties": {"x": schema}, "$defs": {"Zip": {"type": "string"}}}})
    assert repr(tool.typed("x", text)) == repr(value)


NOTATIONS = ["Qwen3", "Qwen3.5", "GLM-4.5", "GLM-Z1-0414", "gemma-4-31B", "gpt-oss", "Mistral-Nemo", "Llama-3.1"]


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_damaged_reply_streams_to_what_it_parses_to(published, name):
    template, rng = published(name), random.Random(0)
    prompt, ids = written(template, REPLIES["reasoning and a call" if template.markers else "nested"])
    for _ in range(40):
        cuts = sorted(rng.choices(range(len(ids) + 1), k=2))
        damaged = ids[: cuts[0]] + rng.choices([*ids, *range(300)], k=rng.randrange(3)) + ids[cuts[1] :] + ids
        stream = ReplyStream(template, prompt, TOOLS)
        stream.push(damaged), stream.finish(False)
        assert streamed(template, prompt, damaged, stopped=False) == stream.reply


@pytest.mark.parametrize("name", NOTATIONS)
def test_the_work_grows_in_step_with_the_reply(published, name, monkeypatch):
    template, peek, decode = published(name), Scanner.peek, published(name).decode
    prompt, ids = written(template, REPLIES["a call"])
    work = []
    monkeypatch.setattr(Scanner, "peek", lambda self: work.append(1) or peek(self))
    monkeypatch.setattr(template, "decode", lambda ids, **how: work.append(len(ids)) or decode(ids, **how))

    def cost(ids):
        work.clear()
        streamed(template, prompt, ids)
        return sum(work)

    for length in range(len(ids), 0, -7):  # Calls that are whole, and calls that never end.
        assert cost(ids[:length] * 16) < 5.5 * cost(ids[:length] * 4) + 500


def test_a_finished_reply_is_read_in_the_light_of_its_end(published):
    def whole(name, text, stopped):
        template = published(name)
        prompt = template.prompt(build.conversation("a"))
        return parse_reply(template, prompt, template.encode_texts([text])[0], stopped)

    assert whole("Qwen3-Thinking-2507", "At noon.", True) == ParsedReply(text="At noon.")
    assert whole("Qwen3-Thinking-2507", "At noon.", False) == ParsedReply("At noon.")
    assert whole("Qwen2.5", "Low tide.\n</think>\n\nAt noon.", True) == ParsedReply("Low tide.", "At noon.")


@pytest.mark.parametrize("name", ["Qwen3", "Phi-3.5"])
def test_a_conversation_s_tools_are_found_in_either_form(published, name):
    chat = Conversation((Message("system", "Hello", tools=TOOLS), Message("user", "When?")))
    assert json.loads(tools_of(published(name).with_tools(chat))) == json.loads(TOOLS)
    assert tools_of(build.conversation("When?")) == ""
