"""Finds the ids of the tokens that `tokens.train` names."""

from pathlib import Path

from lfc import InputError
from lfc.vocabulary import Vocabulary


def token_ids(model: Path, tokens: list[str]) -> list[int]:
    """Each once, in order. Digits alone are an id already."""
    tokenizer = Vocabulary(model).tokenizer
    ids: list[int] = []
    for token in tokens:
        found = int(token) if token.isascii() and token.isdigit() else tokenizer.token_to_id(token)
        if found is None:
            raise InputError(
                f"tokens.train has {token}, which is no token of the tokenizer in {model}; write "
                "it as tokenizer.json does, or give its id"
            )
        ids.append(found)
    return list(dict.fromkeys(ids))
