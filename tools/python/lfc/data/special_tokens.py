"""The tokens that begin and end a model's texts."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from lfc import InputError
from lfc.data.tokenizer_files import open_tokenizer, read_settings


def named_tokens(model: Path) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and their like. What the tokenizer does not name comes
    from the ids in config.json only if nothing but a tokenizer.json describes it."""
    opened = open_tokenizer(model)
    if opened.named:
        return dict(opened.named)
    config, added = read_settings(model / "config.json"), opened.backend.get_added_tokens_decoder()
    ids = {name: config.get(f"{name}_id") for name in ("bos_token", "eos_token")}
    return {name: added[n].content for name, n in ids.items() if isinstance(n, int) and n in added}


def stop_tokens(tokenizer: Tokenizer, model: Path) -> list[str]:
    """The text of each token that ends generation."""
    found: list[str | None] = [named_tokens(model).get("eos_token")]
    for name in ("generation_config.json", "config.json"):
        ids = read_settings(model / name).get("eos_token_id")
        for number in ids if isinstance(ids, list) else [ids]:
            if isinstance(number, int) and 0 <= number < 2**32:
                found.append(tokenizer.id_to_token(number))
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    return [text for text in dict.fromkeys(found) if text and text in added]


def end_of_text(tokenizer: Tokenizer, model: Path) -> int:
    token = named_tokens(model).get("eos_token")
    found: object = tokenizer.token_to_id(token) if token else None
    for name in ("config.json", "generation_config.json"):
        if found is None:
            found = read_settings(model / name).get("eos_token_id")
    if isinstance(found, list) and found:
        found = found[0]
    if not isinstance(found, int) or found < 0 or tokenizer.id_to_token(found) is None:
        raise InputError(
            f"{model} names no end-of-text token to put after a document or a reply; set eos_token "
            "in its tokenizer_config.json"
        )
    return found


def wrapping(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before and after a text."""
    probe = tokenizer.encode("a 1")
    inside = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    if not inside:
        return probe.ids, []
    return probe.ids[: inside[0]], probe.ids[inside[-1] + 1 :]


def lacking_start(before: list[int], ids: Sequence[int]) -> list[int]:
    """Those of `before` that the text has not written itself."""
    written = next(n for n in range(len(before), -1, -1) if before[len(before) - n :] == [*ids[:n]])
    return before[: len(before) - written]


def lacking_end(tokenizer: Tokenizer, ids: Sequence[int], after: list[int]) -> list[int]:
    """Those of `after` that the text has not written itself, perhaps with a line break behind."""
    for written in range(len(after), 0, -1):
        for end in range(len(ids), max(len(ids) - 4, written - 1), -1):
            if [*ids[end - written : end]] == after[:written]:
                rest = tokenizer.decode([*ids[end:]], skip_special_tokens=False)
                if not rest.strip():
                    return after[written:]
    return after
