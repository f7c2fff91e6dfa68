"""A model's tokenizer, with the tokens that begin and end its texts."""

from pathlib import Path

from lfc import InputError
from lfc.data.special_tokens import lacking_end, lacking_start, named_tokens, wrapping
from lfc.data.tokenizer_files import load_tokenizer, read_settings


class Vocabulary:
    def __init__(self, model: Path) -> None:
        self.model = model
        self.tokenizer = load_tokenizer(model)
        self._before, self._after = wrapping(self.tokenizer)
        added = self.tokenizer.get_added_tokens_decoder()
        self.special: dict[str, int] = {t.content: n for n, t in added.items() if t.special}
        named = {key: self.tokenizer.token_to_id(text) for key, text in named_tokens(model).items()}
        self.bos: int | None = named.get("bos_token")
        self.eos: int | None = named.get("eos_token")
        if self.eos is None:
            self.eos = next(iter(self.listed("config.json", "eos_token_id")), None)
        self.stop_ids = {
            *self.listed("generation_config.json", "eos_token_id"),
            *self.listed("config.json", "eos_token_id"),
            *([] if self.eos is None else [self.eos]),
        }

    def listed(self, file: str, key: str) -> list[int]:
        value = read_settings(self.model / file).get(key)
        ids = value if isinstance(value, list) else [] if value is None else [value]
        if not all(type(token) is int for token in ids):
            raise InputError(
                f"{self.model / file}: {key} is {value!r}; make it a token's id or a list of ids"
            )
        return [token for token in ids if token >= 0]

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
        return (
            lacking_start(self._before, ids) + ids + lacking_end(self.tokenizer, ids, self._after)
        )

    def decode(self, ids: list[int]) -> str:
        text: str = self.tokenizer.decode(ids, skip_special_tokens=True)
        return text


def token_ids(model: Path, tokens: list[str]) -> list[int]:
    """Of the tokens in `tokens.train`: each once, in order. Digits alone are an id already."""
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
