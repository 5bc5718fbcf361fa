"""Format values as Excel does with English (US) settings.

Padding (`_)`, `* `, `?`) and colours are left out.
"""

import operator
import re
from datetime import date, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal, localcontext
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

_TOKEN = re.compile(r'(?ais)"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|上午/下午|e[+-]|y+|m+|d+|h+|s+|a{3,}|.')
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+\.?\d*)\]")
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "=": "eq", "<>": "ne"}
_COLOUR = re.compile(r"(?i)\[(black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]")
_CURRENCY = re.compile(r"\[\$([^-]*)(?:-([\w-]+))?\]")
_ENGLISH, _CHINESE = re.compile(r"(?i)|[0-9a-f]{1,2}09|en-.*"), re.compile(r"(?i)0?[48]04|zh-.*")
# Language codes for the reader's own system's format, or for another calendar or other digits.
_SPECIAL_LANGUAGE = re.compile(r"(?i)f[48]00|x-.*|(?!0*[01]0[0-9a-f]{3}$)[0-9a-f]{5,}")
_DATE_CODE = re.compile(r"[ymdhs]+|\[(h+|m+|s+)\]|aaa+|am/pm|a/p|上午/下午")
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_DIGITS = ("0", "#", "?")
_GENERAL_WIDTH, _MAX_FORMAT_CHARACTERS = 11, 255


class NotReproducible(ValueError):
    """The format depends on the locale, or is not implemented."""


class _Section(NamedTuple):
    tokens: list[str]
    """Codes in lower case, and literal text with a `"` in front."""
    condition: tuple[str, Decimal] | None
    language: str


def shown_number(value: Decimal, form: str, from_1904: bool = False) -> str:
    section, is_signed = _section_for(value, [each for each in _sections(form) if "@" not in each.tokens])
    tokens = section.tokens
    if any(map(_DATE_CODE.fullmatch, tokens)):
        return _date(value, section, from_1904).strip(" ")
    with localcontext(Context(prec=1200, rounding=ROUND_HALF_UP)):
        size = abs(value).scaleb(2 * tokens.count("%"))
        if "general" in tokens:
            text = "".join(general(size) if token == "general" else _literal(token) for token in tokens)
        elif "/" in tokens and any(token in _DIGITS for token in tokens):
            text = _fraction(size, tokens)
        elif "e+" in tokens or "e-" in tokens:
            text = _scientific(size, tokens)
        else:
            text, size = _fixed_point(size, tokens)
    return "-" * bool(is_signed and value < 0 and size and text) + text.strip(" ")


def shown_text(text: str, form: str) -> str:
    if "@" not in form:
        return text
    section = next((each for each in _sections(form) if "@" in each.tokens), None)
    return "".join(text if token == "@" else _literal(token) for token in section.tokens) if section else text


def general(value: Decimal) -> str:
    """Apply the General format: at most 11 characters beside the sign."""
    if not value:
        return "0"
    with localcontext(Context(prec=1200, rounding=ROUND_HALF_UP)):
        whole_digits = max(value.adjusted() + 1, 1)
        fixed = round(value, max(_GENERAL_WIDTH - 1 - whole_digits, 0))
        if fixed.adjusted() < _GENERAL_WIDTH and (value.adjusted() >= -4 or fixed == value):
            return f"{fixed.normalize():f}"
        digits, exponent = f"{value:.5E}".split("E")
    return f"{digits.rstrip('0').rstrip('.')}E{int(exponent):+03}"


def is_date(form: str) -> bool:
    return any(_DATE_CODE.fullmatch(token.lower()) for token in _TOKEN.findall(form[:_MAX_FORMAT_CHARACTERS]))


@lru_cache(maxsize=256)
def _sections(form: str) -> list[_Section]:
    if len(form) > _MAX_FORMAT_CHARACTERS:
        raise NotReproducible
    sections = [_Section([], None, "")]
    for token in _TOKEN.findall(form):
        tokens = sections[-1].tokens
        if token == ";":
            sections.append(_Section([], None, ""))
        elif token[0] in '"\\':
            tokens.append('"' + (token[1:-1] if token[0] == '"' else token[1:]))
        elif match := _CONDITION.fullmatch(token):
            sections[-1] = sections[-1]._replace(condition=(_COMPARISONS[match[1]], Decimal(match[2])))
        elif match := _CURRENCY.fullmatch(token):
            tokens.append('"' + match[1])
            sections[-1] = sections[-1]._replace(language=match[2] or "")
        elif token[0] not in "_*" and not _COLOUR.fullmatch(token):
            tokens.append(token.lower() if token.isascii() else token)
    return sections


def _section_for(value: Decimal, sections: list[_Section]) -> tuple[_Section, bool]:
    """Return the section for `value`, and whether to add a minus sign."""
    if not sections:
        return _Section(["general"], None, ""), True
    defaults = [("ge" if len(sections) == 2 else "gt", Decimal(0)), ("lt", Decimal(0))]
    for number, section in enumerate(sections[:3]):
        is_last = number in (2, len(sections) - 1)
        comparison, bound = section.condition or (("", Decimal(0)) if is_last else defaults[number])
        if not comparison:
            return section, number != 1 or sections[0].condition is not None
        if getattr(operator, comparison)(value, bound):
            return section, not (comparison == "lt" and bound <= 0)
    raise NotReproducible


def _literal(token: str) -> str:
    if token.startswith('"'):
        return token[1:]
    if len(token) > 1 or (token.isascii() and token.isalpha()):
        raise NotReproducible
    return token


def _fixed_point(size: Decimal, tokens: list[str]) -> tuple[str, Decimal]:
    """Return the text, and the scaled and rounded number."""
    kept: list[str] = []
    is_grouped = False
    for at, token in enumerate(tokens):
        if token != "," or not kept or kept[-1] not in (*_DIGITS, "."):
            kept.append(token)
        elif tokens[at + 1 : at + 2] in (["0"], ["#"], ["?"]):
            is_grouped = True
        else:
            size = size.scaleb(-3)
    point = kept.index(".") if "." in kept else len(kept)
    size = round(size, sum(token in _DIGITS for token in kept[point:]))
    whole, _, decimals = f"{size:f}".partition(".")
    before = kept[:point]
    if "." in kept and not any(token in _DIGITS for token in before) and any(token in _DIGITS for token in kept):
        before.append("#")
    text, left = _whole_number(whole.lstrip("0"), before, is_grouped), list(decimals.rstrip("0"))
    for token in kept[point:]:
        text += _literal(token) if token not in _DIGITS else left.pop(0) if left else "0" * (token == "0")
    return text, size


def _whole_number(digits: str, tokens: list[str], is_grouped: bool = False) -> str:
    """Fill digit places from the right. The leftmost takes the rest."""
    places, left, written = sum(token in _DIGITS for token in tokens), list(digits), 0
    pieces: list[str] = []
    for token in reversed(tokens):
        if token not in _DIGITS:
            pieces.append(_literal(token))
            continue
        places -= 1
        taken = [left.pop() for _ in range(min(len(left), 1) if places else len(left))] or ["0"] * (token == "0")
        for digit in taken:
            pieces.append(digit + "," * (is_grouped and written > 0 and written % 3 == 0))
            written += 1
    return "".join(reversed(pieces))


def _scientific(size: Decimal, tokens: list[str]) -> str:
    at = next(at for at, token in enumerate(tokens) if token in ("e+", "e-"))
    mantissa = tokens[:at]
    point = mantissa.index(".") if "." in mantissa else at
    places = [token for token in mantissa[:point] if token in _DIGITS]
    if not places or (len(places) > 1 and places[0] == "0"):
        raise NotReproducible
    exponent = size.adjusted() // len(places) * len(places) if size else 0
    if _fixed_point(size.scaleb(-exponent), mantissa)[1] >= 10 ** len(places):
        exponent += len(places)
    sign = "-" if exponent < 0 else "+" * (tokens[at] == "e+")
    digits = _whole_number(str(abs(exponent)), tokens[at + 1 :])
    return f"{_fixed_point(size.scaleb(-exponent), mantissa)[0]}E{sign}{digits}"


def _fraction(size: Decimal, tokens: list[str]) -> str:
    shape = "".join(" " if token == '" ' else token if len(token) == 1 else "\0" for token in tokens)
    match = re.fullmatch(r"([^#?\d]*)(?:([#?0]+) +)?[#?]+/([#?]+|[1-9]\d*)([^#?\d]*)", shape)
    if not match:
        raise NotReproducible
    whole, part = divmod(Fraction(size), 1) if match[2] else (0, Fraction(size))
    if match[3].isdigit():
        below = int(match[3])
        above = int(part * below + Fraction(1, 2))
    else:
        above, below = part.limit_denominator(10 ** len(match[3]) - 1).as_integer_ratio()
    if match[2] and above in (0, below):
        text = str(whole + (above > 0))
    else:
        text = f"{whole} " * bool(whole or "0" in (match[2] or "")) + f"{above}/{below}"
    return "".join([*map(_literal, tokens[: match.end(1)]), text, *map(_literal, tokens[match.start(4) :])])


def _date(serial: Decimal, section: _Section, from_1904: bool) -> str:
    tokens, places = section.tokens, section.tokens.count("0")
    if not 0 <= serial < 2_957_000 or places > 3 or _SPECIAL_LANGUAGE.fullmatch(section.language):
        raise NotReproducible
    seconds, fraction = divmod(int(serial * 86400 * 10**places + Decimal("0.5")), 10**places)
    days, hour, decimals = seconds // 86400, seconds // 3600 % 24, list(f"{fraction:0{places}}")
    codes = [(at, token.lstrip("[")[0]) for at, token in enumerate(tokens) if re.fullmatch(r"\[?[ymdhs]+\]?", token)]
    letters = "".join(letter for _, letter in codes)
    minutes = {codes[match.start()][0] for match in re.finditer(r"(?<=h)m|m(?=s)", letters)}
    halves = {"am/pm": ("AM", "PM"), "a/p": ("A", "P"), "上午/下午": ("上午", "下午")}
    clock = {"h": (hour + 11) % 12 + 1 if halves.keys() & tokens else hour, "m": seconds // 60 % 60, "s": seconds % 60}
    text = ""
    for at, token in enumerate(tokens):
        if token == "0":
            text += decimals.pop(0)
        elif not _DATE_CODE.fullmatch(token):
            text += _literal(token)
        elif token in halves:
            text += halves[token][hour >= 12]
        elif token[0] == "[":
            text += f"{seconds // {'h': 3600, 'm': 60, 's': 1}[token[1]]:0{len(token) - 2}}"
        elif token[0] in "hs" or (at in minutes and len(token) <= 2):
            text += f"{clock[token[0]]:0{min(len(token), 2)}}"
        elif days <= 60 and not from_1904:  # Excel's 1900 has a 29 February.
            raise NotReproducible
        else:
            first = date(1904, 1, 1) if from_1904 else date(1899, 12, 30)
            text += _calendar_field(first + timedelta(days), token, section.language)
    return text


def _calendar_field(day: date, code: str, language: str) -> str:
    if code[0] == "y":
        return f"{day.year % 100:02}" if len(code) <= 2 else str(day.year)
    if len(code) <= 2:
        return f"{day.month if code[0] == 'm' else day.day:0{len(code)}}"
    if code[0] == "a" and len(code) > 3 and _CHINESE.fullmatch(language):
        return "星期" + "一二三四五六日"[day.weekday()]
    if code[0] == "a" or not _ENGLISH.fullmatch(language):
        raise NotReproducible
    name = _MONTHS.split()[day.month - 1] if code[0] == "m" else _DAYS.split()[day.weekday()]
    return name[:3] if len(code) == 3 else name[0] if code == "mmmmm" else name
