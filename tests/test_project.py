"""The wheel, the layout, the demo's data and the docs."""

import ast
import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import pytest

from glmtune.cli.parser import flags_of
from glmtune.core.config.options import COMMANDS

from support import runs, tiny

ROOT = Path(__file__).resolve().parents[1]
TRANSLATED = sorted(page.name for page in ROOT.glob("docs/zh/*.md"))


def test_the_wheel_trains_away_from_the_checkout(llama, data, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    job = {"model": str(llama), "data": str(data), "output": "run"}
    script = f"import glmtune; print(glmtune.__file__); glmtune.train(**{job!r})"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.startswith(str(tmp_path / "site")), done.stderr
    assert len(runs.losses(tmp_path / "run")) == 6
    assert (tmp_path / "run" / "report.html").is_file()


def test_no_folder_has_more_than_twelve_modules():
    modules = [path for top in ("src", "tests") for path in (ROOT / top).rglob("*.py") if path.name != "__init__.py"]
    counts = Counter(str(path.parent.relative_to(ROOT)) for path in modules)
    assert {folder: count for folder, count in counts.items() if count > 12} == {}


def test_every_package_says_what_it_does():
    def is_described(init):
        docstring = ast.get_docstring(ast.parse(init.read_bytes())) if init.exists() else None
        return docstring and len(docstring.split()) >= 5 and not docstring.startswith("Private")

    packages = {path.parent for path in (ROOT / "src" / "glmtune").rglob("*.py")}
    assert sorted(str(each.relative_to(ROOT)) for each in packages if not is_described(each / "__init__.py")) == []


def test_the_demo_data_is_what_its_script_writes_and_shares_no_table():
    folder = ROOT / "examples" / "text_to_sql"
    for name, text in runpy.run_path(str(folder / "make_data.py"))["files"]().items():
        assert (folder / name).read_text(encoding="utf-8") == text
    train, held = (
        {row["prompt"].split("(")[0] for row in tiny.read_jsonl(folder / name)}
        for name in ("train.jsonl", "heldout.jsonl")
    )
    assert held and not train & held


def test_the_preference_example_is_what_its_script_writes():
    folder = ROOT / "examples" / "preferences"
    for name, text in runpy.run_path(str(folder / "make_data.py"))["files"]().items():
        assert (folder / name).read_text(encoding="utf-8") == text


def test_the_option_reference_is_current_and_has_every_option():
    page = (ROOT / "docs" / "options.md").read_text(encoding="utf-8")
    assert page == runpy.run_path(str(ROOT / "docs" / "make_options.py"))["page"](), "python docs/make_options.py"
    first_cells = "".join(re.findall(r"^\| (`--.*?) \|", page, re.MULTILINE))
    flags = {each for kind in COMMANDS.values() for name in kind.model_fields for each in flags_of(kind, name)}
    assert set(re.findall(r"--[\w-]+", first_cells)) == flags


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def code_without_comments(page):
    blocks = re.findall(r"```.*?```", page.read_text(encoding="utf-8"), re.DOTALL)
    return [re.sub(r"\s+#.*", "", block) for block in blocks]


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in found]


def in_chinese(target, anchor):
    """Where a Chinese page should link instead: the translation, if there is one, at the heading in the same place."""
    if target.parent != ROOT / "docs" or not (target.parent / "zh" / target.name).exists():
        return target, anchor
    translation = target.parent / "zh" / target.name
    return translation, anchor and anchors(translation)[anchors(target).index(anchor)]


def test_every_link_between_pages_resolves():
    broken = [
        f"{page.relative_to(ROOT)}: {target.name}#{anchor}"
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_both_readmes_give_the_same_commands_and_pages():
    def pages(readme):
        return [link for link in links(readme) if link[0].is_relative_to(ROOT / "docs") and link[0].suffix == ".md"]

    english, chinese = ROOT / "README.md", ROOT / "README.zh-CN.md"
    assert code_without_comments(chinese) == code_without_comments(english)
    assert pages(chinese) == [in_chinese(*link) for link in pages(english)]
    assert {target for target, _ in pages(english)} == set(ROOT.glob("docs/*.md"))
    assert {target for target, _ in pages(chinese)} >= set(ROOT.glob("docs/zh/*.md"))


@pytest.mark.parametrize("name", TRANSLATED)
def test_a_chinese_page_has_the_commands_flags_messages_and_links_of_the_english_one(name):
    def flags(page):
        return set(re.findall(r"--[a-z][\w-]*", prose(page), re.ASCII))

    def quoted_messages(page):
        return set(re.findall(r'"[^"]+"', re.sub(r"`.*?`", "", " ".join(prose(page).split()))))

    english, chinese = ROOT / "docs" / name, ROOT / "docs" / "zh" / name
    assert code_without_comments(chinese) == code_without_comments(english)
    assert flags(chinese) == flags(english)
    assert quoted_messages(chinese) == quoted_messages(english)
    assert len(anchors(chinese)) == len(anchors(english))
    (to_chinese, *english_links), (to_english, *chinese_links) = links(english), links(chinese)
    assert (to_chinese, to_english) == ((chinese, ""), (english, ""))
    assert set(chinese_links) == {in_chinese(*link) for link in english_links}
