"""Write Megatron's .bin and .idx files from their documented layout, without glmtune."""

import struct

import numpy as np


def write_index(prefix, lengths, pointers=None, boundaries=None, code=8):
    lengths = np.asarray(lengths, "<i4")
    pointers = 2 * (np.cumsum(lengths, dtype="<i8") - lengths) if pointers is None else np.asarray(pointers, "<i8")
    boundaries = np.asarray(range(len(lengths) + 1) if boundaries is None else boundaries, "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(boundaries))
    prefix.with_suffix(".idx").write_bytes(header + lengths.tobytes() + pointers.tobytes() + boundaries.tobytes())
    return prefix


def write_corpus(prefix, sequences, boundaries=None):
    prefix.with_suffix(".bin").write_bytes(np.array([t for each in sequences for t in each], "<u2").tobytes())
    return write_index(prefix, [len(each) for each in sequences], boundaries=boundaries)


def counting(lengths, first=10):
    """Make documents in which no id repeats."""
    ends = np.cumsum([first, *lengths])
    return [list(range(start, start + length)) for start, length in zip(ends, lengths, strict=False)]


def documents_of(row, key="input_ids"):
    return [part.tolist() for part in np.split(np.array(row[key]), np.cumsum(row["document_lengths"])[:-1], axis=-1)]
