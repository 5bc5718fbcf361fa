"""A cell is read as Excel shows it."""

import datetime
from decimal import Decimal
from pathlib import Path

import pytest

from glmtune import InputError
from glmtune.data.formats.xlsx.number_formats import shown_number

from support.data.reading import Reader
from support.data.workbooks import SHEET, edited, with_cell, workbook

CASES = Path(__file__).parents[3] / "cases" / "files"
HEADER = ["prompt", "response"]
ACCOUNTING = r'_(* #,##0.00_);_(* \(#,##0.00\);_(* "-"??_);_(@_)'


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)


def replies(dialogues):
    return [reply[2:] for _, reply in dialogues]


def test_numbers_and_dates(read):
    assert replies(read.path(CASES / "nums.xlsx")) == [
        *("12.5%", "$1,234.50", "¥1,234.50", "12.5 %", "12.5%", "12.5%", "12.5%", "1/2", "007", "555-123-4567"),
        *("0.33", "$0.33", "(5.00)", "3.14", "5 kg", "1.2E+05", "0.00001", "1.23457E+17", "9:30", "Mar-24"),
        *("3月4日", "36:00", "TRUE"),
    ]
    assert "A long number is cut short" in read.warnings and "nums.xlsx:19." in read.warnings


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        ("0.333333333333333", "General", "0.333333333"),
        ("-1234.56789012345", "General", "-1234.56789"),
        ("13800138000", "General", "13800138000"),
        ("100000000000", "General", "1E+11"),
        ("1e-10", "General", "1E-10"),
        ("5", 'General"元"', "5元"),
        ("5", "@", "5"),
        ("2.675", "0.00", "2.68"),
        ("-0.001", "0.00", "0.00"),
        ("0.5", "#.##", ".5"),
        ("-1234.5", '"$"#,##0', "-$1,235"),
        ("1234567", '0.0,,"M"', "1.2M"),
        ("12345", r'0\.0,"万"', "1.2万"),
        ("5", "[$€-407]#,##0.00", "€5.00"),
        ("0", ACCOUNTING, "-"),
        ("-1234", ACCOUNTING, "(1,234.00)"),
        ("0", '"yes";"yes";"no"', "no"),
        ("5551234", r"[<=9999999]###\-####;\(###\)\ ###\-####", "555-1234"),
        ("2125551234", r"[<=9999999]###\-####;\(###\)\ ###\-####", "(212) 555-1234"),
        ("12345", "##0.0E+0", "12.3E+3"),
        ("0.000999999", "0.00E+00", "1.00E-03"),
        ("3.14159", r"#\ ??/??", "3 14/99"),
        ("1.3", "# ?/8", "1 2/8"),
        ("2", "# ?/?", "2"),
        ("45355.6", "dddd, mmmm d, yyyy h:mm AM/PM", "Monday, March 4, 2024 2:24 PM"),
        ("45355", r"[$-409]d\-mmm\-yy;@", "4-Mar-24"),
        ("45355", "[$-804]aaaa;@", "星期一"),
        ("0.6", '上午/下午h"时"mm"分"', "下午2时24分"),
        ("0.00104456", "mm:ss.00", "01:30.25"),
    ],
)
def test_a_number_format_gives_excels_text(value, form, shown):
    assert shown_number(Decimal(value), form) == shown


def test_a_cell_is_the_text_that_it_shows(read):
    values = [0.1 + 0.2, 0.125, datetime.date(2024, 1, 2), "a_x000D_\nb", "_x005F_x0041_", "Li", 5]
    formats = {"B3": "0%", "B7": '"Dr. "@', "B8": '_("$"* #,##0.00_)_("$"* \\(#,##0.00\\)_("$"* "-"??_)_(@_)'}
    content = workbook(formats, data=[HEADER, *(["q", each] for each in values)])
    assert replies(read(content, "d.xlsx")) == ["0.3", "13%", "2024-01-02", "a\nb", "_x0041_", "Dr. Li", "$5.00"]
    assert not read.warnings


def test_dates_may_count_from_1904(read):
    content = workbook({"B2": "yyyy/m/d"}, data=[HEADER, ["q", 1]])
    content = edited(content, "xl/workbook.xml", "<workbookPr", '<workbookPr date1904="1"')
    assert replies(read(content, "d.xlsx")) == ["1904/1/2"]


@pytest.mark.parametrize(
    ("form", "shown", "named"),
    [
        ("[DBNum1][$-804]General", "45355", "DBNum1"),
        ("mm-dd-yy", "2024-03-04", "regional date"),
        ("[$-407]mmmm", "2024-03-04", "407"),
        ("[$-F800]dddd, mmmm dd, yyyy", "2024-03-04", "F800"),
        ('[$-411]ggge"年"m"月"', "2024-03-04", "ggge"),
    ],
)
def test_a_format_that_cannot_be_reproduced_is_named_if_its_column_is_used(read, form, shown, named):
    rows = [[*HEADER, "created"], ["q", 45355, 45355]]
    assert replies(read(workbook({"B2": form}, data=rows), "d.xlsx")) == [shown]
    assert named in read.warnings and "d.xlsx:2" in read.warnings
    assert replies(read(workbook({"C2": form}, data=rows), "d.xlsx")) == ["45355"] and not read.warnings


def test_a_date_in_a_built_in_chinese_format_is_no_number(read):
    content = workbook({"B2": "d-mmm"}, data=[HEADER, ["q", 45355]])
    content = edited(content, "xl/styles.xml", 'numFmtId="16"', 'numFmtId="31"')
    assert replies(read(content, "d.xlsx")) == ["2024-03-04"] and "no. 31" in read.warnings


def test_formulas(read):
    with pytest.raises(InputError, match=r"formula.xlsx:2: 'response' is a formula with no saved value"):
        read.path(CASES / "formula.xlsx")
    with pytest.raises(InputError, match="no saved value"):  # As XlsxWriter leaves it.
        read(with_cell("<c><f>1+1</f><v>0</v></c>"), "d.xlsx")
    calculated = edited(with_cell("<c><f>1-1</f><v>0</v></c>"), "xl/workbook.xml", 'fullCalcOnLoad="1"', "")
    assert replies(read(calculated, "d.xlsx")) == ["0"]
    assert read(with_cell('<c t="str"><f>""</f><v></v></c>'), "d.xlsx") == []


def test_shared_rich_text_is_joined_without_its_pronunciation(read):
    strings = "<si><t>a</t></si><si><r><t>東</t></r><r><rPr/><t>京</t></r><rPh><t>トウキョウ</t></rPh></si>"
    assert replies(read(with_cell('<c t="s"><v>1</v></c>', strings), "d.xlsx")) == ["東京"]


def test_merged_cells(read):
    assert read.path(CASES / "merged.xlsx") == [["u:q1", "a*same"], ["u:q2", "a*same"], ["u:q3", "a*c"]]
    rows = [["Title"], HEADER, ["q", "a"], [None, "b"], ["tall", "c"], [None, None], ["Section"], ["r", "d"]]
    content = workbook(merged=["A1:B1", "A3:A4", "A5:A6", "B5:B6", "A7:B7"], data=rows)
    assert read(content, "d.xlsx") == [["u:q", "a*a"], ["u:q", "a*b"], ["u:tall", "a*c"], ["u:r", "a*d"]]


def test_empty_cells_and_rows_cost_nothing(read):
    assert read.path(CASES / "wide.xlsx")
    far = edited(workbook(data=[HEADER, ["q", "a"]]), SHEET, '<row r="2"', '<row r="2000000000"')
    assert read(far, "d.xlsx") == [["u:q", "a*a"]]
