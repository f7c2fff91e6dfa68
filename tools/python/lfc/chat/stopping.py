"""The tokens at which a model's text ends."""

from pathlib import Path

from lfc.chat.messages import turn
from lfc.chat.replies import mark
from lfc.chat.templates import ChatTemplate, find_sources
from lfc.data.vocabulary import Vocabulary


def end_of_turn(template: ChatTemplate, vocabulary: Vocabulary) -> list[str]:
    """The special token that closes a reply, which a base model's files do not name."""
    turns = [turn("user", "?"), turn("assistant", mark(1))]
    # A template that is at fault shows it on the real prompt.
    after = (template.attempt(turns) or "").partition(mark(1))[2].lstrip()
    return [token for token in vocabulary.special if after.startswith(token)]


def stop_ids(model: Path) -> list[int]:
    """Those that the model's files name, and that of its chat template, if it has one."""
    vocabulary = Vocabulary(model)
    ids = set(vocabulary.stop_ids)
    if "default" in find_sources(model)[1]:
        closing = end_of_turn(ChatTemplate.load(model, None, {}), vocabulary)
        ids |= {vocabulary.special[token] for token in closing}
    return sorted(ids)
