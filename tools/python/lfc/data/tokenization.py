"""Tokenizes text of any size, in bounded memory and on all cores.

The ids are those that the tokenizer gives for each whole file. A file is cut only where a word
ends, and only where a trial shows that what follows leaves the tokens before the cut as they are.
Each piece is then encoded behind the text that precedes it, whose own tokens are dropped, so that
no tokenizer takes the piece for the start of a text and adds a space to it.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lfc.data.token_files import Integers
from lfc.data.vocabulary import Vocabulary, lacking_start
from lfc.data.workers import batched, map_in_order

PIECE_CHARACTERS = 1 << 15
CONTEXT_CHARACTERS = 256
EDGE_TOKENS = 8  # enough of a document to see whether it has its own begin and end tokens
# After a letter or digit, a space or one of the stops of scripts that write no spaces.
WORD_END = re.compile(r"(?<=[^\W_])[\s.,\u3001\u3002\uff0c]")
LONGEST_WORD = 1 << 18
ANYWHERE = re.compile(".", re.DOTALL)


@dataclass(frozen=True)
class Piece:
    document: int
    text: str
    context_tokens: int  # the leading tokens, which belong to the piece before


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False).ids


def cuts_in(text: str) -> re.Pattern[str]:
    """A text that has grown so long with no cut is base64 or the like, which has no words."""
    return WORD_END if len(text) < LONGEST_WORD else ANYWHERE


def split(tokenizer: Tokenizer, blocks: Iterable[str], document: int) -> Iterator[Piece]:
    text, context_tokens, position = "", 0, PIECE_CHARACTERS
    step = PIECE_CHARACTERS
    for block in (whole[n : n + step] for whole in blocks for n in range(0, len(whole), step)):
        text += block
        limit = len(text) - CONTEXT_CHARACTERS
        while match := cuts_in(text).search(text, position, max(limit, 0)):
            cut = match.start()
            start = max(cut - CONTEXT_CHARACTERS, 0)
            context = encode(tokenizer, text[start:cut])
            if encode(tokenizer, text[start : cut + CONTEXT_CHARACTERS])[: len(context)] != context:
                position = cut + CONTEXT_CHARACTERS + 1  # odd, to get out of step with a pattern
                continue
            yield Piece(document, text[:cut], context_tokens)
            text, context_tokens = text[start:], len(context)
            position, limit = cut - start + PIECE_CHARACTERS, limit - start
        position = max(position, limit)
    if text:
        yield Piece(document, text, context_tokens)


def encode_with_offsets(
    tokenizer: Tokenizer, text: str
) -> tuple[NDArray[np.int32], NDArray[np.uint32]]:
    """The ids, and [tokens, 2] with each token's start and end in the text. A sample too goes in
    pieces, as the tokenizer needs some 200 bytes for each character."""
    ids, offsets = [np.zeros(0, np.int32)], [np.zeros((0, 2), np.uint32)]
    start = 0  # of the piece, with its context
    for piece in split(tokenizer, [text], 0):
        encoding = tokenizer.encode(piece.text, add_special_tokens=False)
        own = slice(piece.context_tokens, None)
        ids.append(np.array(encoding.ids[own], np.int32))
        offsets.append(np.array(encoding.offsets[own], np.uint32).reshape(-1, 2) + np.uint32(start))
        start += max(len(piece.text) - CONTEXT_CHARACTERS, 0)
    return np.concatenate(ids), np.concatenate(offsets)


def encode_pieces(tokenizer: Tokenizer, pieces: list[Piece]) -> list[tuple[int, Integers]]:
    encodings = tokenizer.encode_batch_fast([p.text for p in pieces], add_special_tokens=False)
    return [
        (piece.document, np.array(encoding.ids[piece.context_tokens :], np.int32))
        for piece, encoding in zip(pieces, encodings, strict=True)
    ]


def encode_documents(
    vocabulary: Vocabulary, documents: Iterable[Iterable[str]]
) -> Iterator[tuple[Integers, bool]]:
    """Runs of ids, each with whether it ends a document. An end-of-text token goes between two.
    No begin or end token is added beside one that is there already."""
    tokenizer, before, after = vocabulary.tokenizer, vocabulary.before, vocabulary.after
    pieces = (p for n, blocks in enumerate(documents) for p in split(tokenizer, blocks, n))
    batches = batched(pieces, lambda piece: len(piece.text))
    current = None
    tail: list[int] = []
    for batch in map_in_order(partial(encode_pieces, tokenizer), batches):
        for document, ids in batch:
            if document != current:
                head = ids[:EDGE_TOKENS].tolist()
                start = lacking_start(before, head)
                if current is not None:
                    separator = [vocabulary.end_of_text]
                    between = after if after[-1:] == separator else after + separator
                    end = lacking_start(vocabulary.lacking_end(tail, between), start + head)
                    yield np.array(end, np.int32), True
                current, tail = document, []
                yield np.array(start, np.int32), False
            tail = (tail + ids[-EDGE_TOKENS:].tolist())[-EDGE_TOKENS:]
            yield ids, False
    if current is not None:
        yield np.array(vocabulary.lacking_end(tail, after), np.int32), True
