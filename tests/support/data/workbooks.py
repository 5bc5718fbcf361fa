"""Make xlsx files."""

import io
import zipfile

import openpyxl

SHEET = "xl/worksheets/sheet1.xml"


def workbook(formats=(), merged=(), **sheets):
    """Build an xlsx file. `formats` and `merged` apply to the last sheet."""
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    for cell, form in dict(formats).items():
        sheet[cell].number_format = form
    for cells in merged:
        sheet.merge_cells(cells)
    book.save(file)
    return file.getvalue()


def edited(content, part, old, new):
    """Replace text in one part of a workbook. A missing part counts as empty."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        parts = {part: b""} | {name: source.read(name) for name in source.namelist()}
        assert old.encode() in parts[part]
        parts[part] = parts[part].replace(old.encode(), new.encode(), 1)
        for name, data in parts.items():
            archive.writestr(name, data)
    return file.getvalue()


def with_cell(cell, strings=None):
    """Build a workbook whose one reply is this XML, with these shared strings."""
    content = workbook(data=[["prompt", "response"], ["q"]])
    content = edited(content, SHEET, "</row></sheetData>", f"{cell}</row></sheetData>")
    return edited(content, "xl/sharedStrings.xml", "", f"<sst>{strings}</sst>") if strings else content
