"""The `merge` command: joins sets of token files, in order, into one."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np

from lfc.data import token_files
from lfc.data.token_files import IMAGES, TokenReader, TokenWriter


def append(writer: TokenWriter, reader: TokenReader, as_ones: bool) -> None:
    for boundaries in reader.document_ends():
        writer.add_boundaries(boundaries + writer.sequences)
    for lengths in reader.lengths():
        writer.add_lengths(lengths)
    for tokens in reader.tokens():
        writer.write(np.ones_like(tokens) if as_ones else tokens)


def merge(prefixes: list[Path], output: Path, task: str) -> None:
    """Each file takes the narrowest type that holds all its sources'. An absent mask is ones."""
    sets = [token_files.open_set(prefix, task) for prefix in prefixes]
    with token_files.folder_for(output), ExitStack() as stack:
        writers = []
        for key, prefix in token_files.prefixes_by_key(output, task).items():
            sources = [readers.get(key) or readers["input_ids"] for readers in sets]
            dtype = np.dtype("u1") if key == IMAGES else np.result_type(*(s.dtype for s in sources))
            try:
                writers.append(stack.enter_context(TokenWriter(prefix, dtype)))
            except OSError as error:
                raise token_files.unwritable(prefix, error) from error
            for readers, source in zip(sets, sources, strict=True):
                if key == IMAGES and key not in readers:
                    for lengths in source.lengths():
                        writers[-1].add_documents([np.zeros(0, np.uint8)] * len(lengths))
                else:
                    append(writers[-1], source, as_ones=key not in readers)
        token_files.publish(writers)
