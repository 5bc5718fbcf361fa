"""The metrics that fit labels, JSON and tool calls, the user's own, and how `eval` shows them."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import glmtune
from glmtune.builders.setup import Setup
from glmtune.cli.eval_text import eval_lines
from glmtune.core.chat.conversation import Call, Conversation, Message
from glmtune.core.chat.parsing.reply import ParsedReply
from glmtune.evaluation.cases import cases_of
from glmtune.evaluation.structured import call_scores, json_scores
from glmtune.evaluation.summary import Summary
from glmtune.evaluation.user_metrics import MetricError, load_metrics
from glmtune.generation.continuation import Reply

from support import build, tiny
from support.data.real_templates import FERRY, OVEN, TOOLS, reply, result, user

UNCHANGED = SimpleNamespace(round_trip=lambda text: text, markers=None)
PROSE = "The ferry leaves the eastern pier at noon, unless the tide is too low for it."


def cases(references, trained=()):
    return cases_of([build.conversation("Well?", reference) for reference in references], UNCHANGED, trained)


def summary(predictions, references, trained=(), template=UNCHANGED):
    replies = [ParsedReply(text=text) for text in predictions]
    return Summary(cases(references, trained), replies, [True] * len(replies), template, trained).as_json()


@pytest.fixture
def says(monkeypatch):
    """Make the model give these ids, or these texts."""

    def script(folder, replies):
        template = build.template_of(folder)
        ids = [template.encode_texts([each])[0] if isinstance(each, str) else each for each in replies]
        monkeypatch.setattr("glmtune.generation.decoding.generate", lambda *_: [Reply(each, True) for each in ids])

    return script


def test_macro_f1_is_that_of_scikit_learn_s_own_example():
    found = summary("021001", "012012")
    assert found["kinds"]["labels"]["metrics"] == pytest.approx({"accuracy": 1 / 3, "macro_f1": 0.8 / 3})
    assert found["confusion"]["counts"] == [[2, 0, 0], [1, 0, 1], [0, 2, 0]]
    assert (found["confusion"]["precision"][0], found["confusion"]["recall"][0]) == (2 / 3, 1)


def test_a_reply_that_is_no_label_is_a_miss_but_no_class():
    predictions, references = [" yes\n", "Yes", "no", "maybe"], ["yes", "yes", "no", "no"]
    found = summary(predictions, references)
    assert (found["metrics"]["accuracy"], found["metrics"]["macro_f1"]) == pytest.approx((0.5, 2 / 3))
    assert (found["confusion"]["labels"], found["confusion"]["no_label"]) == (["no", "yes"], [1, 1])
    trained = summary(predictions, references, ["maybe", "never", "no", "yes"])
    assert trained["confusion"]["labels"] == ["maybe", "no", "yes"]
    assert trained["metrics"]["macro_f1"] == pytest.approx(4 / 9)


def test_a_label_that_the_tokenizer_normalizes_can_be_right():
    template = SimpleNamespace(round_trip=lambda text: text.replace("，", ","))
    found = summary(["好,快", "差", "好,快"], ["好，快", "差", "差"], template=template)
    assert found["confusion"]["counts"] == [[1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("references", "trained", "kinds"),
    [
        (["a", "b", "a"], [], "lll"),
        (["Paris", "Oslo", "Rome"], [], "ppp"),
        (["a", "new", "b"], ["a", "b"], "lll"),
        (['{"a": 1}', "```json\n[]\n```", '{"a": 1}', "12", "{so}"], [], "jjjpp"),
        (["a", "b"] * 3 + [PROSE, "Thanks.", "[1]"], [], "llllllppj"),
        (["OK.", "No."] * 3 + [PROSE] * 30, [], "p" * 36),
    ],
)
def test_the_references_tell_the_task(references, trained, kinds):
    assert "".join(case.kind[0] for case in cases(references, trained)) == kinds


def test_each_kind_of_a_mixture_is_scored_on_its_own_records():
    found = summary([*"aaaaaa", "{}", PROSE], [*"aaabbb", '{"a": 1}', PROSE])
    assert {kind: scores["examples"] for kind, scores in found["kinds"].items()} == {"labels": 6, "json": 1, "prose": 1}
    wanted = {"accuracy": 0.5, "macro_f1": 1 / 3, "json_valid": 1, "json_match": 0, "exact_match": 0.5}
    assert {name: found["metrics"][name] for name in wanted} == pytest.approx(wanted)
    assert found["kinds"]["prose"]["metrics"]["rouge-l"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("prediction", "reference", "wanted"),
    [
        ('{"b":[1.0],\n"a":"\\u4e1c"}', '{"a": "东", "b": [1]}', (1, 1, 1)),
        ('{"a": true}', '{"a": 1}', (1, 0, 0)),
        ('{"a": "1"}', '{"a": 1}', (1, 0, 0)),
        ('{"a": {}}', '{"a": []}', (1, 0, 0)),
        ('{"a": {"x": 1, "y": 0}, "z": 2}', '{"a": {"x": 1, "y": 2}}', (1, 0, 0.4)),
        ('{"a": [2, 1]}', '{"a": [1, 2]}', (1, 0, 1)),
        ("[1, 1, 1]", "[1]", (1, 0, 0.5)),
        ('{"a": NaN}', '{"a": 1}', (0, 0, 0)),
        ("[" * 100_000, "[]", (0, 0, 0)),
        ("```json\n[1]\n```", "[1]", (0, 0, 0)),
        ("[1]", "```json\n[1]\n```", (1, 1, 1)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_json(prediction, reference, wanted):
    assert tuple(json_scores(prediction, reference).values()) == pytest.approx(wanted)


def test_calls():
    first, second = Call("f", '{"a": 1, "b": 2}'), Call("g", "{}")

    def scores(*predicted):
        return tuple(call_scores(predicted, [first, second]).values())

    assert scores(second, Call("f", '{"b":2,"a":1}')) == (1, 1, 1)
    assert scores(Call("f", '{"a": 1, "b": 3}'), second) == pytest.approx((0, 1, 2 / 3))
    assert scores(first, second, second) == pytest.approx((0, 0, 6 / 7))
    assert scores() == scores(Call("h", first.arguments)) == (0, 0, 0)


@pytest.mark.parametrize("name", ["GLM-4.7", "GLM-4-0414", "Phi-3.5", "chatglm3-6b"])
def test_eval_scores_calls_in_the_model_s_own_notation(shared, template_model, says, name, tmp_path):
    folder = shared / "reference" / name / "model" if name.startswith("chatglm") else template_model(name)
    template = build.template_of(folder)

    def written(text, *calls):
        made = tuple(Call(each["function"]["name"], json.dumps(each["function"]["arguments"])) for each in calls)
        chat = Conversation((Message("user", "When?"), Message("assistant", text, True, calls=made)))
        return build.targets_of(template.encode(template.with_tools(chat)))[:-1]

    answers = [reply("One moment.", FERRY, OVEN), reply("", FERRY), reply("Never.")]
    records = [{"messages": [user("When?"), answer], "tools": TOOLS} for answer in answers]
    says(folder, [written("", OVEN, FERRY), written("At noon."), written("", OVEN)])
    data = tiny.write_jsonl(tmp_path / "d.jsonl", records)
    found = glmtune.evaluate(model=folder, data=data, predictions=tmp_path / "p.jsonl", max_length=2048)
    assert found["kinds"]["calls"]["examples"] == 2
    assert [found["metrics"][key] for key in ("call_match", "call_name_match", "unwanted_calls")] == [0.5, 0.5, 1]
    assert tiny.read_jsonl(tmp_path / "p.jsonl")[2]["prediction"] == 'set_oven\n{"degrees": 187}'
    assert [each["record"][-1] for each in found["worst"]] == ["2", "3"]
    says(folder, [written("", OVEN, FERRY), written("At noon."), written("", OVEN)])
    fewer = glmtune.evaluate(model=folder, data=data, generate=True, worst_replies=1, max_length=2048)
    assert fewer["worst"] == found["worst"][:1]

    loop = {"messages": [user("When?"), reply("", FERRY), result(0, "12:00"), reply("At noon.")], "tools": TOOLS}
    says(folder, [written("At noon."), written("At noon."), written("", FERRY), written("", OVEN)])
    data = tiny.write_jsonl(tmp_path / "loops.jsonl", [loop, loop])
    found = glmtune.evaluate(model=folder, data=data, predictions=tmp_path / "p.jsonl", max_length=2048)
    assert [found["metrics"][key] for key in ("call_match", "exact_match")] == [0.5, 1]
    assert [row["reference"] for row in tiny.read_jsonl(tmp_path / "p.jsonl")] == ["At noon."] * 2


def test_the_terminal_shows_what_fits_and_no_control_characters(cli, llama, says, tmp_path):
    rows = [{"prompt": f"[red]cat\x1b[2J {at}", "response": label} for at, label in enumerate(["好评", "b\x07"] * 2)]
    says(llama, ["好评", "好评", "好评", "\x1b]0;x\x07\nno"])
    shown = cli("eval", "--model", llama, "--data", tiny.write_jsonl(tmp_path / "d.jsonl", rows), "--generate").out
    assert "accuracy: 0.5000\nmacro_f1: 0.4000\n" in shown
    assert not re.search("rouge|bleu|exact_match|[\x07\x1b]", shown)
    assert (
        "reference \\ prediction  b\\x07  好评  (no label)  precision  recall    F1\n"
        "b\\x07                       0     1           1       0.00    0.00  0.00\n"
        "好评                        0     2           0       0.67    1.00  0.80\n"
    ) in shown
    assert "[red]cat\\x1b[2J 3" in shown and "2J 2" not in shown


def test_many_labels_are_shown_by_their_most_frequent_confusions():
    found = summary([*"abcdefghij", *"bbcdefghi?", "b"], [*"abcdefghij" * 2, "a"])
    assert list(eval_lines({"examples": 21, **found}))[-2:] == ["     2  a -> b", "     1  j -> (no label)"]


OWN = """
import numpy
def each(prediction, reference): return prediction == reference
def unnamed(got, wanted): return got == "a" and wanted == "b"
def swapped(reference, prediction, prompt): return (reference, prediction, prompt) == ("b", "a", "Well?")
def lists(references, predictions): return numpy.array(predictions) == numpy.array(references)
def corpus(predictions, **_): return numpy.float32(len(predictions) / 4)
def reward(completions, prompts, **columns): return [0.5, None]
def several(prediction, reference): return {"x": 1, "y": None if reference == "a" else 0}
def accuracy(prediction, reference): return 0.25
def raises(prediction, reference): return 1 / (prediction == reference)
def text(prediction, reference): return "1"
def nan(predictions): return float("nan")
def short(predictions): return [1]
def nothing(prediction): pass
def needs_more(completions, answer): pass
def short_names(ref, pred): return (ref, pred) == ("b", "a")
def half_named(prediction, target): return (prediction, target) == ("a", "b")
def scikit(y_true, y_pred): return (y_true == ["a", "b"] and y_pred == ["a", "a"]) / 2
def plurals(guesses, answers): return (guesses == ["a", "a"] and answers == ["a", "b"]) / 2
def annotated(got: list[str], wanted: list[str]): return plurals(got, wanted)
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return lambda name: f"{tmp_path / 'own.py'}:{name}"


def test_a_metric_of_one_s_own_takes_records_or_lists(own):
    halves = ["each", "unnamed", "swapped", "lists", "corpus", "reward"]
    halves += ["short_names", "half_named", "scikit", "plurals", "annotated"]
    found = {}
    for metric in load_metrics([own(name) for name in [*halves, "several", "accuracy"]]):
        found |= metric(cases("ab"), ["a", "a"])
    assert found == dict.fromkeys(halves, 0.5) | {"several.x": 1, "several.y": 0, own("accuracy"): 0.25}


@pytest.mark.parametrize(
    ("name", "said"),
    [("text", "returned '1'"), ("nan", "returned nan"), ("short", "1 scores for 2"), ("nothing", "None for every")],
)
def test_a_metric_must_give_numbers(own, name, said):
    with pytest.raises(MetricError, match=said):
        load_metrics([own(name)])[0](cases("ab"), ["a", "a"])


@pytest.mark.parametrize(("name", "said"), [("eech", "Did you mean each"), ("needs_more", "'answer'"), ("", "Python")])
def test_a_bad_metric_is_refused_before_the_model_loads(own, llama, data, name, said, monkeypatch):
    monkeypatch.delattr(Setup, "load")
    with pytest.raises(glmtune.InputError, match=said):
        glmtune.evaluate(model=llama, data=data, metric=own(name))


def test_a_metric_that_fails_loses_neither_replies_nor_scores(cli, own, llama, says, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"prompt": "cat", "response": each} for each in ("red", "blue")])
    says(llama, ["red", "red"])
    done = cli("eval", "--model", llama, "--data", data, "--metric", own("raises"), "--metric", own("each"), "--json")
    assert [done.json["metrics"][name] for name in ("raises", "each", "exact_match")] == [None, 0.5, 0.5]
    assert re.search(r"own.py:11 raised ZeroDivisionError.* on .*d.jsonl:2", done.err)
    saved = Path(re.search(r"saved in (.*)\.\n", done.err)[1])
    assert [row["prediction"] for row in tiny.read_jsonl(saved)] == ["red", "red"]
