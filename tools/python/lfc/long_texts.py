"""Tokenizes a sample in pieces, as the tokenizer needs some 200 bytes for each character."""

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lfc.tokenization import CONTEXT_CHARACTERS, split


def encode_with_offsets(
    tokenizer: Tokenizer, text: str
) -> tuple[NDArray[np.int32], NDArray[np.uint32]]:
    """The ids, and [tokens, 2] with each token's start and end in the text."""
    ids, offsets = [np.zeros(0, np.int32)], [np.zeros((0, 2), np.uint32)]
    start = 0  # of the piece, with its context
    for piece in split(tokenizer, [text], 0):
        encoding = tokenizer.encode(piece.text, add_special_tokens=False)
        own = slice(piece.context_tokens, None)
        ids.append(np.array(encoding.ids[own], np.int32))
        offsets.append(np.array(encoding.offsets[own], np.uint32).reshape(-1, 2) + np.uint32(start))
        start += max(len(piece.text) - CONTEXT_CHARACTERS, 0)
    return np.concatenate(ids), np.concatenate(offsets)
