"""One server, one trained run and a browser, for the tests of `glmtune ui`."""

import os
import shutil
from contextlib import chdir

import pytest
from playwright.sync_api import expect, sync_playwright

import glmtune
from glmtune.web.workspace import Workspace

from support.web import pages
from support.web.site import PATIENCE, Site


@pytest.fixture(scope="session")
def site(tmp_path_factory, llama):
    """Its folder has `model`, `tickets.csv`, and `runs/terminal`, which the page did not start."""
    folder = (tmp_path_factory.mktemp("site") / "work").resolve()
    shutil.copytree(llama, folder / "model")
    pages.write_tickets(folder / "tickets.csv")
    with chdir(folder):
        columns = {"data": "tickets.csv", "prompt_column": "留言", "response_column": "部门"}
        recipe = {"max_steps": 30, "learning_rate": 0.05, "eval_size": 2, "device": "cpu"}
        glmtune.train(model="model", output="runs/terminal", **columns, **recipe)
    running = Site(folder)
    running.start()
    yield running
    status, _, errors = running.stop()
    running.kill_jobs()
    assert status == 0 and "Traceback" not in errors, errors


@pytest.fixture(scope="module")  # Playwright keeps an event loop running, which other modules' tests must not find.
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs Chromium on the PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        launched = playwright.chromium.launch(executable_path=chromium, args=flags, chromium_sandbox=not is_root)
        yield launched
        launched.close()


@pytest.fixture
def page(request, browser, site):
    """The open page. It fails a test in which a script fails, the policy blocks something, or another host is asked."""
    # With reduced motion the progress bars stand still, so the browser does not draw while it waits.
    context = browser.new_context(locale=getattr(request, "param", "en-US"), reduced_motion="reduce")
    context.set_default_timeout(1000 * PATIENCE)
    opened, faults = context.new_page(), []
    opened.on("pageerror", faults.append)
    opened.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    context.on("request", lambda sent: sent.url.startswith(site.origin) or faults.append(sent.url))
    opened.goto(site.address)
    yield opened
    assert opened.locator("main img").count() == 0
    context.close()
    assert faults == []


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A working folder without a server, beside a folder `outside`."""
    for name in ("work/uploads", "outside"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("work/data.csv", "work/uploads/data.txt", "work/own.py", "outside/data.csv", "outside/code.py"):
        (tmp_path / name).write_text("prompt,response\na,b\n")
    monkeypatch.chdir(tmp_path / "work")
    return Workspace(tmp_path / "work")
