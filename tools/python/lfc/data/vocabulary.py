"""A model's tokenizer, with the tokens that begin and end its texts."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from lfc import InputError
from lfc.data.tokenizer_files import load_tokenizer, named_tokens, read_settings


def lacking_start(before: list[int], ids: Sequence[int]) -> list[int]:
    """Those of `before` that the text has not written itself."""
    written = next(n for n in range(len(before), -1, -1) if before[len(before) - n :] == [*ids[:n]])
    return before[: len(before) - written]


class Vocabulary:
    """`before` and `after` are the special tokens that the tokenizer puts around a text."""

    def __init__(self, model: Path) -> None:
        self.model = model
        self.tokenizer = load_tokenizer(model)
        probe = self.tokenizer.encode("a 1")
        inside = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self.before: list[int] = probe.ids[: inside[0]] if inside else probe.ids
        self.after: list[int] = probe.ids[inside[-1] + 1 :] if inside else []
        self.added = self.tokenizer.get_added_tokens_decoder()
        self.special: dict[str, int] = {t.content: n for n, t in self.added.items() if t.special}
        named = {key: self.tokenizer.token_to_id(text) for key, text in named_tokens(model).items()}
        self.bos: int | None = named.get("bos_token")
        own = [] if (eos := named.get("eos_token")) is None else [eos]
        trained, generating = map(self._listed_eos, ("config.json", "generation_config.json"))
        self.eos: int | None = next(iter(own + trained), None)
        self.stop_ids: list[int] = list(dict.fromkeys(own + generating + trained))

    def _listed_eos(self, name: str) -> list[int]:
        value = read_settings(file := self.model / name).get("eos_token_id")
        ids = value if isinstance(value, list) else [] if value is None else [value]
        if not all(type(token) is int for token in ids):
            raise InputError(
                f"{file}: eos_token_id is {value!r}; make it a token's id or a list of ids"
            )
        return [token for token in ids if token >= 0]

    @cached_property
    def end_of_text(self) -> int:
        token = next(iter(self.stop_ids), None) if self.eos is None else self.eos
        if token is None or self.tokenizer.id_to_token(token) is None:
            raise InputError(
                f"{self.model} names no end-of-text token to put after a document or a reply; set "
                "eos_token in its tokenizer_config.json"
            )
        return token

    def generation_setting(self, key: str) -> object:
        return read_settings(self.model / "generation_config.json").get(key)

    @property
    def prefix(self) -> int:
        """What stands before a text that has no context."""
        token = self.eos if self.bos is None else self.bos
        if token is None or self.tokenizer.id_to_token(token) is None:
            raise InputError(
                f"{self.model} names no token to put before a text; set bos_token or eos_token in "
                "its tokenizer_config.json to one of the tokenizer's"
            )
        return token

    def encode(self, text: str, wrap: bool = True) -> list[int]:
        """With `wrap`, the text gets those of the tokenizer's begin and end tokens that it lacks.
        A chat needs none, since its template writes them."""
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False).ids
        if not wrap:
            return ids
        return lacking_start(self.before, ids) + ids + self.lacking_end(ids, self.after)

    def lacking_end(self, ids: Sequence[int], after: list[int]) -> list[int]:
        """Those of `after` that the text has not written itself, perhaps before a line break."""
        for written in range(len(after), 0, -1):
            for end in range(len(ids), max(len(ids) - 4, written - 1), -1):
                if [*ids[end - written : end]] == after[:written]:
                    rest = self.tokenizer.decode([*ids[end:]], skip_special_tokens=False)
                    if not rest.strip():
                        return after[written:]
        return after

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)


def token_ids(model: Path, tokens: list[str]) -> list[int]:
    """Of the tokens in `tokens.train`: each once, in order. Digits alone are an id already."""
    tokenizer = load_tokenizer(model)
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
