"""Detect a file's encoding with chardet."""

import codecs
import re
from collections.abc import Iterable
from contextlib import suppress

MARKED = ("utf-8-sig", "utf-16", "utf-32")
"""The encodings that a byte order mark announces."""

# Unicode, and the code pages in which Windows saves text. Offered every code page, chardet is right less often.
_CANDIDATES = (
    *("utf-8", *MARKED, "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "gb18030", "big5", "cp932", "cp949"),
    *("euc-jp", "cp874", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256"),
)
# chardet names Hong Kong's Big5, which lacks characters that Windows writes, such as the euro sign.
_CODECS = {"big5hkscs": "cp950"}
_ASCII = bytes(range(1, 128))
_LINE = re.compile(rb"[^\n]{1,512}\n?|\n")
# chardet rules an encoding out for one bad byte, so it is shown little: damage further on spoils only its record.
_ENOUGH_BYTES, _ENOUGH_DIFFERENT_BYTES = 64, 12


def guess_encoding(blocks: Iterable[bytes]) -> str:
    """Guess a file's codec from as few of its blocks as needed."""
    sample = _first_lines_beyond_ascii(blocks)
    # chardet would say the same of these, but its tables would take 36 MiB of every job's memory limit.
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := codecs.getincrementaldecoder("utf-8")().decode(sample)):
            return "utf-8-sig" if text.startswith("\ufeff") else "utf-8"
    import chardet

    guess = chardet.detect(
        sample + b"\n",
        max_bytes=len(sample) or 1,  # A byte beyond this tells chardet that the sample may end within a character.
        include_encodings=_CANDIDATES,
        no_match_encoding="utf-8",
        compat_names=False,
    )
    name = guess["encoding"] or "utf-8"
    return _CODECS.get(name, name)


def _first_lines_beyond_ascii(blocks: Iterable[bytes]) -> bytes:
    """Sample the first non-ASCII lines. UTF-16's zero bytes count as non-ASCII."""
    sample = b""
    for block in blocks:
        is_plain = block.isascii() and b"\0" not in block and sample[-1:].isascii()
        for line in () if is_plain else _LINE.findall(block):
            # A character that a block's end divides may have an ASCII byte as its second half.
            if line.translate(None, _ASCII) or not sample[-1:].isascii():
                sample += line
                telling = sample.translate(None, _ASCII)
                if len(telling) >= _ENOUGH_BYTES or len(set(telling)) >= _ENOUGH_DIFFERENT_BYTES:
                    return sample
    return sample
