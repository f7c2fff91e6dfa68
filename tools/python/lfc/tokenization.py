"""Tokenizes text of any size, in bounded memory and on all cores.

The ids are those that the tokenizer gives for each whole file. A file is cut only where a word
ends, and only where a trial shows that what follows leaves the tokens before the cut as they are.
Each piece is then encoded behind the text that precedes it, whose own tokens are dropped, so that
no tokenizer takes the piece for the start of a text and adds a space to it.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tokenizers import Tokenizer

from lfc import InputError
from lfc.megatron import write_tokens
from lfc.text import read_blocks

PIECE_CHARACTERS = 1 << 15
CONTEXT_CHARACTERS = 256
PIECES_AT_ONCE = 128
# After a letter or digit, a space or one of the stops of scripts that write no spaces.
WORD_END = re.compile(r"(?<=[^\W_])[\s.,\u3001\u3002\uff0c]")


@dataclass(frozen=True)
class Piece:
    document: int
    text: str
    context_tokens: int  # the leading tokens, which belong to the piece before


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False).ids
    return ids


def split(tokenizer: Tokenizer, blocks: Iterable[str], document: int) -> Iterator[Piece]:
    text, context_tokens, position = "", 0, PIECE_CHARACTERS
    for block in blocks:
        text += block
        limit = len(text) - CONTEXT_CHARACTERS
        while match := WORD_END.search(text, position, max(limit, 0)):
            cut = match.start()
            start = max(cut - CONTEXT_CHARACTERS, 0)
            context = encode(tokenizer, text[start:cut])
            if encode(tokenizer, text[start : cut + CONTEXT_CHARACTERS])[: len(context)] != context:
                position = cut + CONTEXT_CHARACTERS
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
    try:
        return json.loads(file.read_bytes()).get(key) if file.exists() else None
    except (ValueError, AttributeError) as error:
        raise InputError(f"{file} is not a JSON object: {error}") from error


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
            f"{model} names no end-of-text token to put between files; set eos_token in its "
            "tokenizer_config.json, or join the files into one"
        )
    return found


def tokenize_files(files: list[Path], model: Path, prefix: Path) -> int:
    """Writes each file as a document, with an end-of-text token between two. Returns the count."""
    tokenizer = load_tokenizer(model)
    before, after = wrapping(tokenizer)
    separator = [end_of_text(tokenizer, model)] if len(files) > 1 else []
    between = after if after[-1:] == separator else after + separator

    def encoded() -> Iterator[tuple[int, list[int]]]:
        pieces = (p for n, file in enumerate(files) for p in split(tokenizer, read_blocks(file), n))
        current = None
        while batch := list(islice(pieces, PIECES_AT_ONCE)):
            texts = [piece.text for piece in batch]
            encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            for piece, encoding in zip(batch, encodings, strict=True):
                if piece.document != current:
                    if current is not None:
                        yield current, between
                    current = piece.document
                    yield current, before
                yield piece.document, encoding.ids[piece.context_tokens :]
        if current is None:
            others = " like the files beside it" if len(files) > 1 else ""
            raise InputError(f"{files[0]} is empty{others}; training needs text")
        yield current, after

    return write_tokens(prefix, encoded(), max(tokenizer.get_vocab().values()) + 1)
