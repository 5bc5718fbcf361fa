"""The page's translations."""

import json
import re
from pathlib import Path

import glmtune
from glmtune.core.config.options import COMMANDS

STATIC = Path(glmtune.__file__).with_name("web") / "static"


def catalogue(name):
    return json.loads((STATIC / "locales" / f"{name}.json").read_text(encoding="utf-8"))


def places(text):
    return set(re.findall(r"[{<](\d)[}>]", text))


def test_every_text_of_the_page_is_translated_with_the_same_values():
    scripts = "".join(path.read_text(encoding="utf-8") for path in STATIC.rglob("*.js"))
    translated = catalogue("zh/page")
    assert translated.keys() == set(re.findall(r'\bt\(\s*"([^"]+)"', scripts))
    assert [text for text, translation in translated.items() if places(text) != places(translation)] == []


def test_a_messages_translation_uses_only_parts_that_it_has():
    for pattern, translation in [*catalogue("en/messages").items(), *catalogue("zh/messages").items()]:
        assert re.findall(r"\{(\d)\}", pattern) == list(map(str, range(len(places(pattern)))))
        assert places(translation) <= places(pattern)


def test_the_catalogues_describe_only_options_that_exist():
    for key in [*catalogue("en/options")["options"], *catalogue("zh/options")["options"]]:
        command, _, name = key.rpartition(".")
        assert any(name in kind.model_fields for each, kind in COMMANDS.items() if command in ("", each)), key
