"""Reads and writes Megatron's .bin/.idx token files, in memory that does not grow with them.

An index is a header and three arrays: each sequence's length, its start in bytes, and the number of
the sequence at each boundary between documents.
"""

import secrets
import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lfc import InputError

Integers = NDArray[np.integer[Any]]

HEADER = struct.Struct("<9sQBQQ")
MAGIC = b"MMIDIDX\0\0"
TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
MAX_SEQUENCE = 2**31 - 1
CHUNK = 1 << 16  # numbers

NOT_COUNTED = -100
MASK, IMAGES = "attention_mask", "images"  # a set need not have these
PROMPTS, STOPS, RECORDS = "prompt_ids", "stop_ids", "records"  # the last is bytes of JSON
PAIR_KEYS = ("chosen_input_ids", "chosen_labels", "rejected_input_ids", "rejected_labels")
KEYS = {
    "pretrain": ("",),
    "sft": ("input_ids", "labels", MASK, IMAGES),
    "dpo": PAIR_KEYS,
    "reward": PAIR_KEYS,
    "grpo": (PROMPTS, STOPS, RECORDS),
}


def prefixes_by_key(prefix: Path, task: str) -> dict[str, Path]:
    """MindSpeed's names, which say "packed" whether or not the samples are."""
    return {key: Path(f"{prefix}_packed_{key}_document") if key else prefix for key in KEYS[task]}


def draft_of(file: Path) -> Path:
    return Path(f"{file}.partial-{secrets.token_hex(4)}")


def unwritable(prefix: Path, error: OSError) -> InputError:
    return InputError(f"cannot write {prefix}.bin: {error.strerror}; choose another prefix")


@contextmanager
def folder_for(prefix: Path) -> Iterator[None]:
    """Makes the folder if need be, and then removes it again if it has stayed empty."""
    is_new = not prefix.parent.exists()
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(prefix, error) from error
    try:
        yield
    finally:
        if is_new:
            with suppress(OSError):
                prefix.parent.rmdir()


def read_chunks(file: IO[bytes], dtype: DTypeLike, count: int) -> Iterator[Integers]:
    for done in range(0, count, CHUNK):
        yield np.frombuffer(file.read(min(CHUNK, count - done) * np.dtype(dtype).itemsize), dtype)


def starts_of(lengths: Iterable[Integers], dtype: np.dtype[Any]) -> Iterator[Integers]:
    """In bytes, for sequences that lie back to back."""
    position = 0
    for chunk in lengths:
        sizes = chunk.astype("<i8") * dtype.itemsize
        ends = position + np.cumsum(sizes)
        yield ends - sizes
        position = int(ends[-1])


class TokenWriter:
    """Writes drafts, which are deleted on leaving its context unless `publish` has renamed them."""

    def __init__(self, prefix: Path, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self.files = {end: Path(f"{prefix}{end}") for end in (".bin", ".idx")}
        self.drafts = {end: draft_of(file) for end, file in self.files.items()}
        self.tokens = self.sequences = self.documents = 0
        self._unfinished = 0  # tokens of the document that is being written

    def __enter__(self) -> Self:
        folder = self.files[".bin"].parent
        with ExitStack() as stack:
            for draft in self.drafts.values():
                stack.callback(draft.unlink, missing_ok=True)
            self._bin = stack.enter_context(self.drafts[".bin"].open("wb"))
            self._lengths = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            self._boundaries = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def write(self, tokens: Integers) -> None:
        """This and the next two append to one array each. The caller keeps them in step."""
        self._bin.write(tokens.astype(self.dtype, copy=False).tobytes())
        self.tokens += len(tokens)

    def add_lengths(self, lengths: Integers | list[int]) -> None:
        self._lengths.write(np.asarray(lengths, "<i4").tobytes())
        self.sequences += len(lengths)

    def add_boundaries(self, boundaries: Integers | list[int]) -> None:
        self._boundaries.write(np.asarray(boundaries, "<i8").tobytes())
        self.documents += len(boundaries)

    def add_documents(self, documents: Sequence[Integers]) -> None:
        self.write(np.concatenate(documents))
        self.add_boundaries(self.sequences + 1 + np.arange(len(documents)))
        self.add_lengths([len(document) for document in documents])

    def add_tokens(self, tokens: Integers) -> None:
        """To the document that `end_document` will end."""
        self.write(tokens)
        self._unfinished += len(tokens)

    def end_document(self) -> None:
        """A document is one sequence, unless its length needs more than 32 bits."""
        size, self._unfinished = self._unfinished, 0
        self.add_lengths([min(MAX_SEQUENCE, size - done) for done in range(0, size, MAX_SEQUENCE)])
        self.add_boundaries([self.sequences])

    def finish_drafts(self) -> None:
        self._bin.close()
        code = next(code for code, name in TYPES.items() if self.dtype == name)
        with self.drafts[".idx"].open("wb") as index:
            index.write(HEADER.pack(MAGIC, 1, code, self.sequences, self.documents + 1))
            self._lengths.seek(0)
            shutil.copyfileobj(self._lengths, index)
            self._lengths.seek(0)
            for starts in starts_of(read_chunks(self._lengths, "<i4", self.sequences), self.dtype):
                index.write(starts.tobytes())
            index.write(bytes(8))
            self._boundaries.seek(0)
            shutil.copyfileobj(self._boundaries, index)


def publish(writers: list[TokenWriter]) -> None:
    """The indices appear last, so a new set that has them all is whole. Images come first, as their
    absence would not show, and a set that has none has no file for them."""
    writers = writers[::-1]
    has_images = writers[0].files[".bin"].name.endswith(f"_packed_{IMAGES}_document.bin")
    if has_images and not writers[0].tokens:
        for file in writers.pop(0).files.values():  # an earlier set of this name may have had them
            file.unlink(missing_ok=True)
    for writer in writers:
        writer.finish_drafts()
    for end in (".bin", ".idx"):
        for writer in writers:
            writer.drafts[end].replace(writer.files[end])


class TokenReader:
    """Refuses an index that does not describe its .bin. Each method yields arrays in chunks."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        self._bin, self._index = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        try:
            with self._index.open("rb") as index:
                header = index.read(HEADER.size).ljust(HEADER.size, b"\0")
            self._bytes = self._bin.stat().st_size
        except OSError as error:
            raise InputError(
                f"cannot read {error.filename}: {error.strerror}; token files come as a .bin and "
                "an .idx for each of the task's keys"
            ) from error
        magic, version, code, self.sequences, self._boundaries = HEADER.unpack(header)
        if (magic, version) != (MAGIC, 1):
            raise self._damaged("is not an index in Megatron's format")
        if code not in TYPES:
            raise self._damaged(f"has the type code {code}, which is not that of an integer")
        self.dtype = np.dtype(TYPES[code])
        self._check_arrays()

    def _check_arrays(self) -> None:
        size = self._index.stat().st_size
        needed = HEADER.size + 12 * self.sequences + 8 * self._boundaries
        if size != needed:
            raise self._damaged(f"has {size:,} bytes, but its header calls for {needed:,}")
        starts = self._array(4 * self.sequences, "<i8", self.sequences)
        if any(lengths.min() < 0 for lengths in self.lengths()) or not all(
            map(np.array_equal, starts, starts_of(self.lengths(), self.dtype))
        ):
            raise self._damaged("has sequences that do not lie back to back")
        needed = sum(int(lengths.sum()) for lengths in self.lengths()) * self.dtype.itemsize
        if self._bytes != needed:
            raise self._damaged(f"describes {needed:,} bytes, but {self._bin} has {self._bytes:,}")

    def _damaged(self, fault: str) -> InputError:
        return InputError(f"{self._index} {fault}; prepare the data again")

    def _array(self, offset: int, dtype: str, count: int) -> Iterator[Integers]:
        with self._index.open("rb") as index:
            index.seek(HEADER.size + offset)
            yield from read_chunks(index, dtype, count)

    def lengths(self) -> Iterator[Integers]:
        return self._array(0, "<i4", self.sequences)

    def document_ends(self) -> Iterator[Integers]:
        return self._array(12 * self.sequences + 8, "<i8", self._boundaries - 1)

    def tokens(self) -> Iterator[Integers]:
        with self._bin.open("rb") as file:
            yield from read_chunks(file, self.dtype, self._bytes // self.dtype.itemsize)

    def sequence_starts(self, most: int = MAX_SEQUENCE) -> Iterator[tuple[int, Integers]]:
        """Each sequence's length, and its first `most` tokens."""
        position = 0
        for lengths in self.lengths():
            for length in lengths.tolist():
                yield length, np.fromfile(self._bin, self.dtype, min(length, most), offset=position)
                position += length * self.dtype.itemsize


def exists(prefix: Path) -> bool:
    return any(Path(f"{prefix}{end}").exists() for end in (".bin", ".idx"))


def open_set(prefix: Path, task: str) -> dict[str, TokenReader]:
    """The task's files by key, which must agree. The mask and the images may be absent."""
    prefixes = prefixes_by_key(prefix, task)
    if not any(map(exists, prefixes.values())):
        for other in KEYS:
            if any(map(exists, prefixes_by_key(prefix, other).values())):
                raise InputError(
                    f"{prefix} is token files for task {other}, but task is {task}; set "
                    f"task={other}, or name other data"
                )
    readers = {
        key: TokenReader(p) for key, p in prefixes.items() if key not in (MASK, IMAGES) or exists(p)
    }

    first = next(iter(readers.values()))
    for key, reader in readers.items():
        ids = readers["rejected_input_ids"] if key.startswith("rejected") else first
        is_aligned = ids is not reader and key not in (IMAGES, STOPS, RECORDS)
        if reader.sequences != first.sequences:
            found = f"{reader.sequences:,} samples, but {first.prefix} has {first.sequences:,}"
        elif is_aligned and not all(map(np.array_equal, reader.lengths(), ids.lengths())):
            found = f"samples of other lengths than those of {ids.prefix}"
        else:
            continue
        raise InputError(f"{reader.prefix} has {found}; prepare the data again")
    return readers
