"""Each screen of the page, in a browser, with a tiny model."""

import json
import re
import shlex
import shutil

import openpyxl
import pytest
import yaml
from playwright.sync_api import expect

import glmtune

from support import runs
from support.web.pages import HOSTILE, TICKETS, downloaded, field, figure, go, press, type_folded, write_tickets

MISTRANSLATED = """async () => {
  const { message } = await import("./js/lib/i18n.js");
  const filled = (text) => text.replace(/[{<](\\d)[}>]/g, "#$1");
  const catalogue = Object.entries(await (await fetch("locales/zh/messages.json")).json());
  return catalogue.filter(([source, translation]) => message(filled(source)) !== filled(translation));
}"""
"""The messages that another message's pattern catches first."""


def chart_data(page, name):
    datasets = "canvas => Chart.getChart(canvas).data.datasets.map(({label, data}) => [label, data])"
    return dict(page.get_by_role("img", name=name, exact=True).evaluate(datasets))


def test_a_spreadsheet_is_uploaded_checked_planned_trained_and_compared(page, site, tmp_path):
    more = [TICKETS[1], ("长" * 60, "物流"), ("多", "一", "格")]
    page.locator("input[type=file]").set_input_files(write_tickets(tmp_path / "工单 $(id).csv", more))
    expect(page.get_by_role("cell", name=f"{HOSTILE} 0")).to_be_visible()
    field(page, "prompt_column").get_by_label("留言").check()
    page.get_by_label("Answer column").select_option("部门")
    page.get_by_label("Maximum length").fill("100")
    press(page, "Check the data")
    expect(page.locator("mark").first).to_have_text("=1+1<|im_end|>")
    expect(page.locator(".example").first).to_contain_text(HOSTILE)
    expect(page.locator("dd")).to_have_text(["12", "1", "1", "1"])
    assert sum(chart_data(page, "How long the examples are")["Examples"]) == 12
    for kind, line in (("repeat an earlier one", 12), ("cut to the maximum length", 13), ("cannot be used", 14)):
        expect(page.locator("details, .notice").filter(has_text=kind)).to_contain_text(f"工单 $(id).csv:{line}")
    press(page, "Train without them")
    expect(page.get_by_text("Training will leave them out.")).to_be_visible()

    page.reload()  # The draft and the result are still there.
    expect(page.locator("mark").first).to_be_visible()
    go(page, "Model and plan")
    expect(page.get_by_text("It learns from uploads/工单 $(id).csv")).to_be_visible()
    for text, share in (("tickets.csv", ""), ("", "0.1")):  # Second thoughts do not lose the held-out share.
        type_folded(page, "Validation", "Evaluation data", text)
        expect(page.get_by_label("Share held out")).to_have_value(share)
    type_folded(page, "Method", "LoRA rank", "-4")
    expect(field(page, "lora_rank").get_by_role("alert")).to_contain_text("should be greater than 0")
    type_folded(page, "Method", "LoRA rank", "4")
    expect(page.locator("pre", has_text="lora_rank: 4")).to_be_visible()
    job, command = page.locator("pre").all_text_contents()
    assert shlex.split(command)[4:] == [
        *("--max-length", "100", "--data", "uploads/工单 $(id).csv", "--skip-bad-records", "--prompt-column", "留言"),
        *("--response-column", "部门", "--eval-fraction", "0.1", "--lora-rank", "4", "--output", "runs/工单-id--1"),
    ]
    press(page, "Check the plan")
    expect(page.get_by_text("It fits.")).to_be_visible()
    expect(figure(page, "Training time")).to_contain_text("estimated, for 6 steps")
    assert min(chart_data(page, "Where the memory goes")["Weights"]) > 0
    press(page, "Start training")
    expect(page.get_by_role("status")).to_have_text("Finished")

    run = site.folder / "runs" / "工单-id--1"
    record = yaml.safe_load((run / "run.yaml").read_text(encoding="utf-8"))
    assert {name for name, value in yaml.safe_load(job).items() if record[name] != value} <= {"model", "data", "output"}
    curves = chart_data(page, "Loss")
    assert [point["y"] for point in curves["Training"]] == runs.losses(run) and curves["Evaluation"]
    expect(figure(page, "Step")).to_have_text("6 / 6")
    expect(figure(page, "Peak memory")).to_have_text(re.compile(r"[\d.]+ [MG]iBpredicted"))
    expect(page.get_by_role("columnheader", name="After step 6")).to_be_visible()

    go(page, "Runs")
    for name in ("runs/terminal", "runs/工单-id--1"):
        page.get_by_label(f"Compare {name}").check()
    press(page, "Compare the ticked runs")
    expect(page.get_by_role("row", name="LoRA rank").get_by_role("cell")).to_have_text(["LoRA rank", "8", "4"])
    assert [len(points) for points in chart_data(page, "Loss").values()] == [30, 6]


def test_the_base_and_the_tuned_model_chat_side_by_side(page, site):
    page.goto(f"{site.origin}/#try?run=runs/terminal")
    page.get_by_text("More settings").click()
    page.get_by_label("Max new tokens").fill("6")
    for turn, text in enumerate((HOSTILE, "包裹"), start=1):
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        page.get_by_label("Your message").fill(text)
        page.keyboard.press("Enter")
        expect(page.locator("[data-side]:not([aria-busy])")).to_have_count(2 * turn)
    expect(page.locator(".asked")).to_have_text([HOSTILE, "包裹"])
    replies = [page.locator(f"[data-side={side}] > span").first.text_content() for side in ("base", "tuned")]
    adapters = None, site.folder / "runs/terminal/final"
    job = {"model": site.folder / "model", "prompt": HOSTILE, "max_new_tokens": 6}
    assert replies == [glmtune.chat(**job, adapter=adapter)["reply"] for adapter in adapters]
    assert replies[0] != replies[1]
    page.reload()
    expect(page.locator(".asked")).to_have_count(2)


def test_a_file_is_scored_with_all_its_mistakes(page, site):
    page.goto(f"{site.origin}/#try?run=runs/terminal&tab=score")
    page.get_by_label("Or pick one from the working folder").select_option("tickets.csv")
    type_folded(page, "Decoding", "Max new tokens", "1")  # So that every reply is wrong.
    press(page, "Score")
    expect(figure(page, "Accuracy")).to_have_text("0.0%base model: 0.0%")
    mistakes = page.get_by_role("region", name="Replies that differ from your answer: 10")
    expect(mistakes.get_by_role("row", name=HOSTILE)).to_have_count(5)
    with downloaded(page, "scored.xlsx").open("rb") as file:
        references = openpyxl.load_workbook(file).active["B"][1:]
    assert [(cell.value, cell.data_type) for cell in references] == [(label, "s") for _, label in TICKETS]


def test_a_table_is_labelled_and_its_formulas_stay_text(page, site, tmp_path):
    (tmp_path / "new.csv").write_text("编号,留言\n007,=cmd|x\n008,包裹没到\n", encoding="gbk")
    page.goto(f"{site.origin}/#try?run=runs/terminal&tab=label")
    page.locator("input[type=file]").set_input_files(tmp_path / "new.csv")
    expect(page.get_by_label("File to write")).to_have_value("runs/terminal/new-labelled.xlsx")
    page.get_by_label("File to write").fill("runs/terminal/new.csv")
    press(page, "Label")
    expect(page.get_by_role("columnheader")).to_have_text(["编号", "留言", "prediction"])
    page.reload()  # The job is found again in the run's folder.
    _, *rows = (line.split(",") for line in downloaded(page, "new.csv").read_text(encoding="utf-8").splitlines())
    assert [row[:2] for row in rows] == [["007", "'=cmd|x"], ["008", "包裹没到"]]
    assert {row[2] for row in rows} <= {"'=1+1", "物流"}


def test_a_run_is_exported_merged_and_as_gguf(page, site):
    page.goto(f"{site.origin}/#export?run=runs/terminal")
    press(page, "Export")
    expect(page.get_by_text("Saved as runs/terminal/merged")).to_be_visible()
    assert json.loads((site.folder / "runs/terminal/merged/export.json").read_text())["content"] == "model"
    press(page, "Export")
    expect(field(page, "output").get_by_role("alert")).to_contain_text("already holds an export")
    page.get_by_label("Format", exact=True).select_option("gguf")
    press(page, "Export")
    assert downloaded(page, "model.gguf").read_bytes().startswith(b"GGUF")


@pytest.mark.parametrize("page", ["zh-CN"], indirect=True)
def test_the_page_follows_the_browsers_language_and_fits_a_narrow_window(page, site):
    shutil.copy(site.folder / "tickets.csv", site.folder / f"{HOSTILE}.csv")
    page.set_viewport_size({"width": 340, "height": 700})
    page.get_by_label("或从工作目录里选择").select_option("tickets.csv")
    page.get_by_label("最大长度").fill("长")
    page.get_by_role("button", name="检查数据").click()
    expect(field(page, "max_length").get_by_role("alert")).to_have_text("“最大长度”的值 '长' 无效：请填整数。")
    expect(page.get_by_label("最大长度")).to_be_focused()
    assert page.evaluate(MISTRANSLATED) == []
    screens = {
        "plan": "模型与方案",
        "runs": "训练记录",
        "runs?run=runs/terminal": "runs/terminal",
        "try?tab=score": "试用",
    }
    for screen, title in (screens | {"export": "导出", "data": "数据"}).items():
        page.goto(f"{site.origin}/#{screen}")
        expect(page.get_by_role("heading", level=1)).to_have_text(title)
        assert page.evaluate("document.documentElement.scrollWidth") <= 340, screen
    page.get_by_role("button", name="English").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Data")
    expect(page.get_by_label("Maximum length")).to_have_value("长")


def test_the_page_works_by_keyboard_and_every_field_has_a_name(page, site):
    def tab_to(target):
        expect(target).to_be_visible()
        for _ in range(40):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return
        pytest.fail(f"Tab never reaches {target}")

    expect(page.get_by_role("option", name="tickets.csv")).to_be_attached()
    tab_to(page.get_by_label("Or pick one from the working folder"))
    page.keyboard.type("tickets")
    tab_to(field(page, "prompt_column").get_by_label("留言"))
    page.keyboard.press("Space")
    tab_to(page.get_by_role("link", name="Next: model and plan"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Model and plan")).to_be_focused()
    expect(page.locator("pre").last).to_contain_text("--data tickets.csv --prompt-column '留言'")
    named = "fields => fields.filter(each => each.labels[0]?.textContent).map(each => each.name)"
    shown = page.locator("input, select, textarea").evaluate_all(named)
    assert sorted(shown) == sorted(option["name"] for option in site.get("setup")["forms"]["train"])
