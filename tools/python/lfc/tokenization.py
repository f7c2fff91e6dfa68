"""Tokenizes text of any size, in bounded memory and on all cores.

The ids are those that the tokenizer gives for each whole file. A file is cut only where a word
ends, and only where a trial shows that what follows leaves the tokens before the cut as they are.
Each piece is then encoded behind the text that precedes it, whose own tokens are dropped, so that
no tokenizer takes the piece for the start of a text and adds a space to it.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from lfc import InputError
from lfc.megatron import Integers
from lfc.special_tokens import read_settings
from lfc.workers import batched, map_in_order

PIECE_CHARACTERS = 1 << 15
CONTEXT_CHARACTERS = 256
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
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False).ids
    return ids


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


def load_tokenizer(model: Path) -> Tokenizer:
    file = model / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_str(file.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing more specific
        raise InputError(f"{file} is not a tokenizer that can be loaded: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def wrapping(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before and after a text."""
    probe = tokenizer.encode("a 1")
    inside = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    if not inside:
        return probe.ids, []
    return probe.ids[: inside[0]], probe.ids[inside[-1] + 1 :]


def read_setting(file: Path, key: str) -> object:
    return read_settings(file).get(key)


def end_of_text(tokenizer: Tokenizer, model: Path) -> int:
    token = read_setting(model / "tokenizer_config.json", "eos_token")
    if isinstance(token, dict):
        token = token.get("content")
    found: object = tokenizer.token_to_id(token) if isinstance(token, str) else None
    if found is None:
        found = read_setting(model / "config.json", "eos_token_id")
    if isinstance(found, list) and found:
        found = found[0]
    if not isinstance(found, int) or found < 0 or tokenizer.id_to_token(found) is None:
        raise InputError(
            f"{model} names no end-of-text token to put between documents; set eos_token in its "
            "tokenizer_config.json, or join the documents into one file"
        )
    return found


def encode_pieces(tokenizer: Tokenizer, pieces: list[Piece]) -> list[tuple[int, Integers]]:
    encodings = tokenizer.encode_batch_fast([p.text for p in pieces], add_special_tokens=False)
    return [
        (piece.document, np.array(encoding.ids[piece.context_tokens :], np.int32))
        for piece, encoding in zip(pieces, encodings, strict=True)
    ]


def encode_documents(
    tokenizer: Tokenizer, model: Path, documents: Iterable[Iterable[str]]
) -> Iterator[tuple[Integers, bool]]:
    """Runs of ids, each with whether it ends a document. An end-of-text token goes between two."""
    before, after = wrapping(tokenizer)

    @cache
    def between() -> Integers:
        separator = [end_of_text(tokenizer, model)]
        return np.array(after if after[-1:] == separator else after + separator, np.int32)

    pieces = (p for n, blocks in enumerate(documents) for p in split(tokenizer, blocks, n))
    batches = batched(pieces, lambda piece: len(piece.text))
    current = None
    for batch in map_in_order(partial(encode_pieces, tokenizer), batches):
        for document, ids in batch:
            if document != current:
                if current is not None:
                    yield between(), True
                current = document
                yield np.array(before, np.int32), False
            yield ids, False
    if current is not None:
        yield np.array(after, np.int32), True
