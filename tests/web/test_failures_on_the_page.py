"""What the page does with a bad file, a job that does not fit, a killed job and a restarted server."""

import shutil
import signal

import pytest
from playwright.sync_api import expect

from support import runs
from support.web.pages import field, figure, go, open_draft, press
from support.web.site import UPLOAD_LIMIT, until

ENDLESS = {"max_steps": "100000", "save_steps": "2", "sample_replies": "0", "batch_size": "1"}
DATA = {"model": "model", "data": ["tickets.csv"], "prompt_column": ["留言"], "response_column": "部门"}


def paused_after(site, run, step):
    """Let a run pass `step`, and pause its process, which then takes no time from the test."""
    until(lambda: (site.folder / run / "metrics.jsonl").exists() and len(runs.losses(site.folder / run)) > step)
    process = site.process_of(run)
    process.suspend()
    return process


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("sheet.xlsx", b"not a workbook", "is damaged or packed.*Copy or unpack it"),
        ("code.py", b"import os", "is not a kind of data file"),
        ("huge.csv", bytes(UPLOAD_LIMIT + 1), "over the upload limit of 2 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_bad_file_is_refused_beside_its_field(page, name, content, message):
    page.locator("input[type=file]").set_input_files({"name": name, "mimeType": "", "buffer": content})
    for words in message.split(".*"):
        expect(field(page, "data").get_by_role("alert")).to_contain_text(words)


def test_a_job_that_does_not_fit_is_not_started_and_a_remedy_makes_it_fit(page, site):
    open_draft(page, site, memory_limit="100MiB", output="runs/tight")
    press(page, "Start training")
    expect(page.get_by_text("There is not enough memory.")).to_be_visible()
    assert not (site.folder / "runs/tight").exists()
    page.get_by_role("row", name="--memory-limit").get_by_role("button", name="Apply").click()
    expect(page.get_by_text("It fits.", exact=True)).to_be_visible()
    expect(page.locator("pre", has_text="memory_limit:")).not_to_contain_text("100MiB")


def test_a_killed_job_resumes_and_a_stopped_one_saves(page, site):
    site.post("jobs", {"command": "train", "options": DATA | ENDLESS | {"output": "runs/killed"}}).raise_for_status()
    process, run = paused_after(site, "runs/killed", 2), site.folder / "runs/killed"
    page.goto(f"{site.origin}/#runs?run=runs/killed")
    expect(page.get_by_role("status")).to_have_text("Running")
    expect(figure(page, "Time left")).not_to_have_text("–")
    process.kill()
    expect(page.get_by_text("The run was interrupted.")).to_be_visible()
    before = runs.losses(run)
    press(page, "Resume")
    expect(page.get_by_role("status")).to_have_text("Running")
    process = paused_after(site, "runs/killed", len(before))
    press(page, "Stop and save")
    expect(page.get_by_role("status")).to_have_text("Stopping")
    process.resume()
    expect(page.get_by_role("status")).to_have_text("Stopped")
    after = runs.losses(run)
    assert after[: len(before)] == before and (run / f"checkpoints/step-{len(after):06}").is_dir()
    expect(page.locator("pre", has_text="Resuming after step")).to_be_attached()


def test_a_restarted_server_finds_the_running_job_and_starts_the_waiting_one(page, site):
    for name, steps in (("first", ENDLESS), ("second", {"max_steps": "1", "sample_replies": "0"})):
        site.post("jobs", {"command": "train", "options": DATA | steps | {"output": f"runs/{name}"}}).raise_for_status()
    process = paused_after(site, "runs/first", 1)
    go(page, "Runs")
    expect(page.get_by_role("row", name="runs/second")).to_contain_text("Waiting")
    shutil.copytree(site.folder / "runs/second", site.folder / "runs/copied")

    site.stop(signal.SIGKILL)
    expect(page.get_by_role("alert")).to_contain_text("is not answering")
    site.start()
    expect(page.get_by_role("alert")).to_contain_text("Open the new address")
    page.goto(f"{site.address}#runs")
    for name, state in (("first", "Running"), ("second", "Waiting"), ("copied", "Stopped"), ("terminal", "Finished")):
        expect(page.get_by_role("row", name=f"runs/{name}")).to_contain_text(state)
    process.kill()
    expect(page.get_by_role("row", name="runs/second")).to_contain_text("Finished")

    page.get_by_role("link", name="runs/copied").click()
    press(page, "Remove")
    expect(page.get_by_role("heading", level=1)).to_have_text("Runs")
    assert not (site.folder / "runs/copied").exists()
