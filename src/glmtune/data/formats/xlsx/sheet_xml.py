"""Stream the XML parts of an xlsx workbook, within limits.

openpyxl's reader has no size limits, fills in every missing cell, and hides merged cells and formulas when streaming.
"""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple
from xml.parsers import expat

from glmtune.core.errors import InputError
from glmtune.data.formats.decompression import check_unpacked_size
from glmtune.data.formats.records import MAX_CHARACTERS, MAX_LEVELS, TOO_LARGE

_BLOCK, _MAX_TAG_BYTES, _LAST_COLUMN = 2**16, 2**22, 2**14
_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")

Element = tuple[str, str, dict[str, str], str]
"""An element's parent tag, tag, attributes and text, without namespaces."""


class StoredCell(NamedTuple):
    column: int
    kind: str
    style: int
    value: str
    formula: str | None
    """Without its `=`. It is empty where the cell shares another's."""


class Package:
    """The zip archive of a workbook."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._archive, self._name = archive, name
        self._parts = {part.filename.replace("\\", "/").lower(): part for part in archive.infolist()}

    def __contains__(self, part: str) -> bool:
        return part.lower() in self._parts

    def links(self, part: str) -> dict[str, tuple[str, str]]:
        """Map a part's relationship ids to their kinds and paths. The root part is ""."""
        folder, name = posixpath.split(part)
        return {
            link["Id"]: (
                link["Type"].rpartition("/")[2],
                posixpath.normpath(posixpath.join("/", folder, link["Target"])).lstrip("/"),
            )
            for _, tag, link, _ in self.elements(posixpath.join(folder, "_rels", f"{name}.rels"))
            if tag == "Relationship"
        }

    def strings(self, part: str) -> list[str]:
        strings: list[str] = []
        runs: list[str] = []
        for parent, tag, _, text in self.elements(part):
            if tag == "t" and parent != "rPh":  # That is the pronunciation of Japanese text.
                runs.append(text)
            elif tag == "si":
                strings.append(_unescaped("".join(runs)))
                runs = []
        return strings

    def rows(self, part: str) -> Iterator[tuple[int, list[StoredCell]]]:
        """Yield each row's number and its non-empty cells."""
        cells: list[StoredCell] = []
        runs: list[str] = []
        line, column, formula = 0, -1, None
        for parent, tag, attributes, text in self.elements(part):
            if (tag == "v" and parent == "c") or (tag == "t" and parent in ("is", "r")):
                runs.append(text)
            elif tag == "f" and parent == "c":
                formula = text
            elif tag == "c":
                column = _column(attributes["r"].rstrip("0123456789")) if "r" in attributes else column + 1
                if column >= _LAST_COLUMN or len(cells) >= _LAST_COLUMN:
                    raise ValueError(f"a row has over {_LAST_COLUMN:,} cells")
                if (value := "".join(runs)) or formula is not None:
                    kind, style = attributes.get("t", "n"), int(attributes.get("s") or 0)
                    cells.append(StoredCell(column, kind, style, _unescaped(value), formula))
                runs, formula = [], None
            elif tag == "row" and parent == "sheetData":
                line = int(float(attributes.get("r", line + 1)))
                yield line, cells
                cells, column = [], -1

    def merged_rows(self, part: str) -> dict[tuple[int, int], int]:
        """Map each merged range's first cell to its last row."""
        ends: dict[tuple[int, int], int] = {}
        # They stand after the rows, and searching for their name is much quicker than parsing up to there.
        for _, tag, attributes, _ in self.elements(part) if self._contains(part, b"mergeCell") else ():
            if tag == "mergeCell" and (span := re.fullmatch(r"([A-Z]+)(\d+):[A-Z]+(\d+)", attributes.get("ref", ""))):
                ends[int(span[2]), _column(span[1])] = int(span[3])
        return ends

    def elements(self, part: str) -> Iterator[Element]:
        """Yield each element as it ends, with text only for cell values and formulas."""
        parser = expat.ParserCreate()
        opened: list[tuple[str, dict[str, str]]] = [("", {})]
        ended: list[Element] = []
        texts: list[str] = []
        size = given = 0

        def start(name: str, attributes: dict[str, str]) -> None:
            opened.append((name.rpartition(":")[2], attributes))
            if len(opened) > MAX_LEVELS:
                raise ValueError("its XML is nested too deeply")

        def end(_: str) -> None:
            nonlocal size
            tag, attributes = opened.pop()
            ended.append((opened[-1][0], tag, attributes, "".join(texts)))
            texts.clear()
            if tag in ("row", "si"):
                size = 0

        def text(piece: str) -> None:
            nonlocal size
            if opened[-1][0] in ("t", "v", "f"):
                texts.append(piece)
                if (size := size + len(piece)) > MAX_CHARACTERS:
                    raise InputError(f"{self._name}: a cell or a row {TOO_LARGE}.", "Shorten or remove it.")

        def refuse_entities(*_: object) -> None:
            raise ValueError("its XML declares a document type")

        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = start, end, text
        parser.StartDoctypeDeclHandler = refuse_entities
        for block in self._blocks(part):
            parser.Parse(block)
            if (given := given + len(block)) - parser.CurrentByteIndex > _MAX_TAG_BYTES:
                raise ValueError("its XML has a tag that does not end")
            yield from ended
            ended.clear()
        parser.Parse(b"", True)
        yield from ended

    def _contains(self, part: str, word: bytes) -> bool:
        tail = b""
        for block in self._blocks(part):
            if word in tail + block:
                return True
            tail = block[-len(word) :]
        return False

    def _blocks(self, part: str) -> Iterator[bytes]:
        if part not in self:
            raise ValueError(f"it has no {part}")
        info = self._parts[part.lower()]
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("Excel does not pack files in this way")  # zipfile unpacks the others without a bound.
        check_unpacked_size(self._name, info.file_size, info.compress_size, "Save its records as CSV or JSONL.")
        with self._archive.open(info) as file:
            while block := file.read(_BLOCK):
                yield block


@lru_cache(maxsize=1024)
def _column(letters: str) -> int:
    if not re.fullmatch(r"[A-Za-z]{1,3}", letters):
        raise ValueError(f"{letters[:20]!r} is no column")
    return sum((ord(letter) - ord("A") + 1) * 26**place for place, letter in enumerate(letters.upper()[::-1])) - 1


def _unescaped(text: str) -> str:
    if "_x" in text:
        halves = _ESCAPE.sub(lambda code: chr(int(code[1], 16)), text)
        text = halves.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return text.replace("\r\n", "\n").replace("\r", "\n")
