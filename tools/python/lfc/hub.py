"""Downloads just the files that a job needs, into Hugging Face's own cache.

The cache is asked before the network. So a name stays at the commit that was first fetched, a run
resumes with the weights that it began with, and a second start needs no connection.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import (
    constants,
    errors,
    hf_hub_download,
    list_repo_tree,
    try_to_load_from_cache,
)

from lfc import InputError

TEMPLATES = "additional_chat_templates"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    # lfc renders these two, so it asks for them even where a mirror lists no folders.
    f"{TEMPLATES}/default.jinja",
    f"{TEMPLATES}/tool_use.jinja",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"


class UnreachableError(InputError):
    """The file is not in the cache, and the hub does not answer."""


def download(name: str, file: str, commit: str | None = None) -> Path | None:
    """The file in the cache, or None if the repository has no such file."""
    try:
        cached = try_to_load_from_cache(name, file, revision=commit)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(name, file, revision=commit))
    except errors.LocalEntryNotFoundError as error:
        # This stands for no connection, and also for any status that lasts, such as 429 or 503.
        cause = error.__cause__ or error
        if is_not_found(cause):
            return None
        advice = (
            "unset HF_HUB_OFFLINE"
            if constants.HF_HUB_OFFLINE
            else "check the name and the connection and try again, set HF_HUB_OFFLINE=1 to use "
            "only what the cache has"
        )
        raise UnreachableError(
            f"{file} of {name} is not in the cache, and the hub does not give it "
            f"({first_line(cause)}); {advice}, or set model to a local folder"
        ) from error
    except errors.EntryNotFoundError:
        return None
    except errors.GatedRepoError as error:
        raise InputError(
            f"{name} is gated; accept its terms at https://huggingface.co/{name}, then set HF_TOKEN"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"the hub has no model {name}; check the name, and set HF_TOKEN if it is private"
        ) from error
    except errors.HfHubHTTPError as error:
        raise InputError(f"the hub refuses {file} of {name}: {first_line(error)}") from error
    except Exception as error:  # each of the hub's transports has errors of its own
        raise InputError(
            f"the download of {file} of {name} failed ({first_line(error)}); check the connection "
            "and the free disk space and try again, or set model to a local folder"
        ) from error


def is_not_found(error: BaseException) -> bool:
    """A mirror may answer 404 without the header by which the hub says what it lacks."""
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def download_required(name: str, file: str, commit: str | None = None) -> Path:
    if path := download(name, file, commit):
        return path
    raise InputError(f"{name} on the hub has no {file}; lfc needs a model in transformers' format")


def fetch_config(name: str) -> Path:
    """The snapshot's folder, which is named after its commit."""
    return download_required(name, "config.json").parent


def list_templates(name: str, commit: str) -> list[str]:
    try:
        listed = list_repo_tree(name, TEMPLATES, revision=commit)
        return [entry.path for entry in listed if entry.path.endswith(".jinja")]
    except Exception as error:  # each of the hub's transports has errors of its own
        if is_not_found(error):
            return []
        raise InputError(
            f"the hub does not list {TEMPLATES} of {name} ({first_line(error)}); check the "
            "connection and try again, or set HF_HUB_OFFLINE=1 to use only what the cache has"
        ) from error


def fetch_tokenizer(name: str, commit: str) -> None:
    # The default template is asked for after the others, so a cache that knows of it has them all.
    known = try_to_load_from_cache(name, f"{TEMPLATES}/default.jinja", revision=commit)
    if known is None and not constants.HF_HUB_OFFLINE:
        for template in sorted(set(list_templates(name, commit)).difference(TOKENIZER_FILES)):
            download_required(name, template, commit)

    def fetch(file: str) -> None:
        try:
            download(name, file, commit)
        except UnreachableError:
            # Offline, the cache stands for the repository: another program may have filled it,
            # with only the files that it asked for.
            if file == "tokenizer.json" or not constants.HF_HUB_OFFLINE:
                raise

    with ThreadPoolExecutor(len(TOKENIZER_FILES)) as pool:
        list(pool.map(fetch, TOKENIZER_FILES))


def fetch_code(name: str, commit: str) -> None:
    """The modules that the config's `auto_map` names, and those that they import."""
    classes = json.loads(download_required(name, "config.json", commit).read_bytes()).get(
        "auto_map", {}
    )
    modules = [
        each.partition(".")[0]
        for each in classes.values()
        if isinstance(each, str) and "--" not in each
    ]
    for module in modules:
        text = download_required(name, f"{module}.py", commit).read_text()
        modules += set(re.findall(r"^\s*from \.(\w+) import", text, re.M)) - set(modules)


def fetch_weights(name: str, commit: str) -> None:
    has_index = isinstance(try_to_load_from_cache(name, WEIGHT_INDEX, revision=commit), str)
    if not has_index and download(name, WEIGHTS, commit):
        return
    index = download(name, WEIGHT_INDEX, commit)
    if not index:
        raise InputError(
            f"{name} on the hub has no {WEIGHTS}, and lfc reads no other format; convert it with "
            "transformers' from_pretrained and save_pretrained, or set init=random"
        )
    try:
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{index} has no weight_map from tensors to files") from error
    for shard in shards:
        download_required(name, shard, commit)
