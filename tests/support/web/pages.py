"""The steps that a user takes on the page, by the names that they see."""

import json

from playwright.sync_api import expect

HOSTILE = "<img src=x onerror=alert(1)>"
TICKETS = [(f"包裹 {number} 没到", "物流") if number % 2 else (f"{HOSTILE} {number}", "=1+1") for number in range(10)]


def write_tickets(path, more=()):
    """Write a table in GBK, as Excel does in China, whose columns glmtune does not know by name."""
    path.write_text("".join(f"{','.join(row)}\r\n" for row in [("留言", "部门"), *TICKETS, *more]), encoding="gbk")
    return path


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def go(page, name):
    page.get_by_role("navigation", name="Steps").get_by_role("link", name=name).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)


def field(page, option):
    """An option's field, with any refusal beside it."""
    return page.locator(f"[data-option={option}]")


def type_folded(page, group, label, text):
    """Type into a field under "More settings"."""
    for summary in (page.get_by_text("More settings"), page.locator(".group > summary", has_text=group)):
        if summary.locator("..").get_attribute("open") is None:
            summary.click()
    page.get_by_label(label, exact=True).fill(text)


def figure(page, name):
    return page.locator(f"dt:text-is('{name}') + dd")


def open_draft(page, site, **options):
    """Open the second screen, as if the first had been filled in."""
    draft = {"model": "model", "data": ["tickets.csv"], "prompt_column": ["留言"], "response_column": "部门"} | options
    page.evaluate(
        "([key, text]) => localStorage.setItem(key, text)", [f"glmtune:{site.folder}:draft", json.dumps(draft)]
    )
    go(page, "Model and plan")


def downloaded(page, name):
    with page.expect_download() as download:
        page.get_by_role("link", name=f"Download {name}").click()
    return download.value.path()
