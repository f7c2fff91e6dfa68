"""Writes Megatron's .bin/.idx token files."""

import secrets
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

MAX_SEQUENCE = 2**31 - 1
TYPE_CODES = {"<u2": 8, "<i4": 4}


def index_bytes(document_lengths: list[int], dtype: str) -> bytes:
    """A document is one sequence, unless its length needs more than 32 bits."""
    lengths: list[int] = []
    boundaries = [0]
    for length in document_lengths:
        lengths += [min(MAX_SEQUENCE, length - done) for done in range(0, length, MAX_SEQUENCE)]
        boundaries.append(len(lengths))
    sizes = np.array(lengths, "<i8")
    starts = (np.cumsum(sizes) - sizes) * np.dtype(dtype).itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, TYPE_CODES[dtype], len(sizes), len(boundaries))
    arrays = sizes.astype("<i4"), starts.astype("<i8"), np.array(boundaries, "<i8")
    return header + b"".join(array.tobytes() for array in arrays)


def write_tokens(prefix: Path, pieces: Iterable[tuple[int, list[int]]], vocabulary: int) -> int:
    """Writes (document number, ids) pieces, and returns the count of tokens.

    The files appear by rename, the index last, so a pair that exists is whole.
    """
    dtype = "<u2" if vocabulary <= 2**16 else "<i4"
    suffix = f".partial-{secrets.token_hex(4)}"
    drafts = {end: Path(f"{prefix}{end}{suffix}") for end in (".bin", ".idx")}
    lengths: dict[int, int] = {}
    try:
        with drafts[".bin"].open("wb") as file:
            for document, ids in pieces:
                file.write(np.array(ids, dtype).tobytes())
                lengths[document] = lengths.get(document, 0) + len(ids)
        drafts[".idx"].write_bytes(index_bytes(list(lengths.values()), dtype))
        for end, draft in drafts.items():
            draft.replace(f"{prefix}{end}")
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    return sum(lengths.values())
