"""The `show` command: token files as text, with the counted tokens in brackets."""

import re
from itertools import islice
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from lfc import InputError
from lfc.data.report import counted
from lfc.data.text import shared_length
from lfc.data.token_files import IMAGES, NOT_COUNTED, PROMPTS, Integers, open_set
from lfc.data.tokenizer_files import load_tokenizer

OPEN, CLOSE = "⟦", "⟧"
DOCUMENT_TOKENS = 512  # a document may be a whole book
REPEATED = re.compile(r"(<[^<>\s]+>)\1+")
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def decode(tokenizer: Tokenizer, ids: Integers) -> str:
    for number in np.unique(ids).tolist():
        if not 0 <= number < 2**32 or tokenizer.id_to_token(number) is None:
            raise InputError(
                f"the token files hold the id {number}, which the model's tokenizer lacks; set "
                "model to the one that they were made for"
            )
    return tokenizer.decode(ids.tolist(), skip_special_tokens=False)


def marked_text(tokenizer: Tokenizer, ids: Integers, counts: np.ndarray) -> str:
    """Runs are not decoded alone, since a decoder may drop a text's first space."""
    text = decode(tokenizer, ids)
    edges = np.flatnonzero(np.diff(counts, prepend=False, append=False))
    parts, done = [], 0
    for number, edge in enumerate(edges):
        position = max(done, shared_length(text, 0, decode(tokenizer, ids[:edge])))
        parts += [text[done:position], CLOSE if number % 2 else OPEN]
        done = position
    return "".join([*parts, text[done:]])


def section(title: str, text: str) -> str:
    visible = CONTROL_CHARACTERS.sub(lambda match: repr(match.group())[1:-1], text)
    return f"--- {title}\n{visible}" + ("\n" if visible.endswith("\n") else "\n\n")


def show(model: Path, prefix: Path, task: str, count: int) -> str:
    tokenizer = load_tokenizer(model)
    readers = open_set(prefix, task)
    total = next(iter(readers.values())).sequences
    sections = []
    if task == "pretrain":
        starts = islice(readers[""].sequence_starts(DOCUMENT_TOKENS), count)
        for number, (length, ids) in enumerate(starts, 1):
            title = f"document {number} of {total:,}: {counted(length, 'token')}, all counted"
            title += f"; the first {len(ids)}" if len(ids) < length else ""
            sections.append(section(title, OPEN + decode(tokenizer, ids) + CLOSE))
    elif task == "grpo":
        for number, (length, ids) in enumerate(
            islice(readers[PROMPTS].sequence_starts(), count), 1
        ):
            title = f"prompt {number} of {total:,}: {counted(length, 'token')}"
            sections.append(section(title, decode(tokenizer, ids)))
        return "".join(sections)
    else:
        sides = [""] if task == "sft" else ["chosen_", "rejected_"]
        streams = {key: reader.sequence_starts() for key, reader in readers.items()}
        for number in range(1, min(count, total) + 1):
            for side in sides:
                length, ids = next(streams[f"{side}input_ids"])
                counts = next(streams[f"{side}labels"])[1].astype(np.int64) != NOT_COUNTED
                counts[:1] = False
                name = f"pair {number} of {total:,}, {side[:-1]}"
                name = name if side else f"sample {number} of {total:,}"
                title = f"{name}: {counted(length, 'token')}, {counts.sum():,} counted"
                text = marked_text(tokenizer, ids, counts)
                if IMAGES in readers:
                    text = REPEATED.sub(lambda run: f"{run[1]} x {run[0].count(run[1])} ", text)
                sections.append(section(title, text))
    return f"Tokens between {OPEN} and {CLOSE} count in the loss.\n\n" + "".join(sections)
