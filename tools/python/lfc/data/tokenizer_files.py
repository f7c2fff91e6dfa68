"""Opens a model's tokenizer as transformers does, which will serve the model.

A tokenizer.json does not settle the ids alone. The tokenizer's class builds the normalizer and the
pre-tokenizer anew, and three other files may add tokens. So transformers itself is asked.
"""

import copy
import json
import os
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from lfc import InputError

SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# Of config.json, these choose the class. The rest might not pass transformers' validation.
CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")


@dataclass(frozen=True)
class OpenedTokenizer:
    backend: Tokenizer  # shared, so not to be changed
    named: dict[str, str]  # the text of `bos_token`, `eos_token` and their like


def read_settings(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        settings = json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError as error:
        raise InputError(f"{file} is not a JSON object: {error}") from error
    if not isinstance(settings, dict):
        raise InputError(f"{file} is not a JSON object, but a {type(settings).__name__}")
    return settings


def kind_of(tokenizer: Tokenizer) -> tuple[type, bool]:
    """The algorithm, and whether the vocabulary spells bytes as GPT-2's does."""
    return type(tokenizer.model), "ByteLevel" in repr(tokenizer.pre_tokenizer)


def ask_transformers(folder: Path, kind: tuple[type, bool]) -> Any:
    """The tokenizer of the class that the folder names. The class that keeps tokenizer.json's own
    steps stands in for one that transformers lacks, and for one of another kind than the file:
    DeepSeek's byte-level files name Llama's class, which would drop every space."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer, TokenizersBackend

    try:
        found: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (ValueError, TypeError, ImportError, AttributeError):
        found = None
    if isinstance(found, TokenizersBackend) and kind_of(found.backend_tokenizer) == kind:
        return found
    return TokenizersBackend.from_pretrained(folder)


@lru_cache(maxsize=1)
def build(description: str, settings: tuple[tuple[str, str], ...]) -> OpenedTokenizer:
    """Takes the files' text. transformers gets a folder of these alone, so it can run no code."""
    backend, named = Tokenizer.from_str(description), {}
    if settings:
        with tempfile.TemporaryDirectory() as folder:
            for name, text in ("tokenizer.json", description), *settings:
                Path(folder, name).write_text(text, "utf-8")
            found = ask_transformers(Path(folder), kind_of(backend))
        backend = found.backend_tokenizer
        named = {k: v for k, v in found.special_tokens_map.items() if isinstance(v, str)}
    backend.no_truncation()
    backend.no_padding()
    return OpenedTokenizer(backend, named)


def open_tokenizer(model: Path) -> OpenedTokenizer:
    """A tokenizer.json with none of SETTINGS_FILES beside it is taken as it is."""
    files = {n: read_settings(model / n) for n in SETTINGS_FILES if (model / n).exists()}
    files.get("tokenizer_config.json", {}).pop("chat_template", None)
    if files:
        config = read_settings(model / "config.json")
        files["config.json"] = {key: config[key] for key in CONFIG_KEYS if key in config}
    file = model / "tokenizer.json"
    try:
        settings = tuple((name, json.dumps(content)) for name, content in files.items())
        return build(file.read_text("utf-8-sig"), settings)
    except ModuleNotFoundError:
        raise
    except Exception as error:  # the libraries raise nothing more specific
        beside = f", with the {' and '.join(files)} beside it," if files else ""
        raise InputError(
            f"{file}{beside} is not a tokenizer that can be loaded: {error}; save it again with "
            "save_pretrained"
        ) from error


def load_tokenizer(model: Path) -> Tokenizer:
    """The one tokenizer of plain text, chats and evaluation. The caller may change its copy."""
    shared = open_tokenizer(model).backend
    tokenizer = copy.deepcopy(shared)
    tokenizer.encode_special_tokens = shared.encode_special_tokens
    return tokenizer


def named_tokens(model: Path) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and their like. What the tokenizer does not name comes
    from the ids in config.json only if nothing but a tokenizer.json describes it."""
    opened = open_tokenizer(model)
    if opened.named:
        return dict(opened.named)
    config, added = read_settings(model / "config.json"), opened.backend.get_added_tokens_decoder()
    ids = {name: config.get(f"{name}_id") for name in ("bos_token", "eos_token")}
    return {name: added[n].content for name, n in ids.items() if isinstance(n, int) and n in added}
