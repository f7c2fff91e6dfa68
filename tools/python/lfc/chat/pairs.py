"""Reads a record as a pair of conversations that answer one prompt: the chosen and the rejected."""

from dataclasses import replace

from lfc.chat import Message
from lfc.chat.conversations import (
    Conversation,
    holds_messages,
    holds_pair,
    holds_prompt,
    holds_ranked,
    is_bare,
    make_conversation,
    read_history,
    read_listed,
    read_prompt,
    read_turns,
    with_plain,
    wrong_task,
)
from lfc.chat.record_shapes import REPLY_HEADER, is_transcript, read_ranked, read_sources
from lfc.data.fields import Fields
from lfc.data.records import RecordError
from lfc.data.text import shared_length


def read_sides(fields: Fields, task: str, need: str) -> list[list[Message]]:
    """Chosen and rejected, each with or without the prompt. ms-swift writes a record for sft, whose
    last reply is the chosen one, and puts the rejected one beside it."""
    if fields.has("rejected") and not fields.has("chosen"):
        chosen = read_listed(fields) if fields.filled("messages") else []
        if chosen and chosen[-1]["role"] == "assistant":
            rejected = read_turns(fields, "rejected", "assistant")
            if all(message["role"] != "user" for message in rejected):
                asked = max((n for n, m in enumerate(chosen) if m["role"] == "user"), default=-1)
                is_text = not holds_messages(fields, "rejected")
                rejected = chosen[: -1 if is_text else asked + 1] + rejected
            return [chosen, rejected]
        if fields.has("response"):
            return [read_turns(fields, name, "assistant") for name in ("response", "rejected")]
    for name in ("chosen", "rejected"):
        if not fields.has(name):
            error = None if fields.names.mapping or holds_pair(fields) else wrong_task(fields, task)
            raise error or fields.lacks(name, need)
    return [read_turns(fields, name, "assistant") for name in ("chosen", "rejected")]


def read_pair(fields: Fields, task: str) -> list[Conversation]:
    """The chosen conversation and the rejected one. Only what follows their prompt counts."""
    if holds_ranked(fields):
        prompt = read_sources(fields, 1)
        return [make_conversation(fields, prompt + s, len(prompt)) for s in read_ranked(fields)]
    need = f"{task} needs a prompt or messages, and a chosen and a rejected reply"
    chosen, rejected = read_sides(fields, task, need)

    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if any(message["role"] == "user" for message in chosen[:shared]):
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    elif fields.filled("messages") and "prompt" not in fields.names.mapping:
        prompt = read_listed(fields)
    elif holds_prompt(fields):
        prompt = read_history(fields) + read_prompt(fields)
    else:
        raise fields.lacks("prompt", need)

    if chosen[:1] and rejected[:1] and "user" in (chosen[0]["role"], rejected[0]["role"]):
        raise RecordError(
            "chosen and rejected must answer the same prompt, but their prompts differ"
        )
    sides = [make_conversation(fields, prompt + side, len(prompt)) for side in (chosen, rejected)]
    names = ["chosen" if fields.has("chosen") else "response", "rejected"]
    texts = [fields.peek(name) for name in names]
    if not holds_prompt(fields) and is_bare(fields) and all(map(is_transcript, texts)):
        start = texts[0].rfind(REPLY_HEADER, 0, shared_length(texts[0], 0, texts[1])) + len(
            REPLY_HEADER
        )
        return [
            replace(side, plain=[(text[:start], False), (text[start:], True)])
            for side, text in zip(sides, texts, strict=True)
        ]
    return [with_plain(fields, side, name) for side, name in zip(sides, names, strict=True)]
