"""Opens the files that together hold one task's data, and checks that they agree."""

from pathlib import Path

import numpy as np

from lfc import InputError
from lfc.data.token_files import IMAGES, KEYS, MASK, TokenReader, prefixes_by_key


def exists(prefix: Path) -> bool:
    return any(Path(f"{prefix}{end}").exists() for end in (".bin", ".idx"))


def open_set(prefix: Path, task: str) -> dict[str, TokenReader]:
    """The task's files by key. The mask and the images may be absent."""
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
        if reader.sequences != first.sequences:
            found = f"{reader.sequences:,} samples, but {first.prefix} has {first.sequences:,}"
        elif (
            ids is not reader
            and key != IMAGES
            and not all(map(np.array_equal, reader.lengths(), ids.lengths()))
        ):
            found = f"samples of other lengths than those of {ids.prefix}"
        else:
            continue
        raise InputError(f"{reader.prefix} has {found}; prepare the data again")
    return readers
