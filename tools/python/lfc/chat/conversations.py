"""Recognises a record by its fields: a text, a conversation, a preference pair, or a question."""

from dataclasses import dataclass, replace

from lfc.chat import Message, Tools
from lfc.chat import record_shapes as shapes
from lfc.chat.loss_flags import Pieces
from lfc.chat.messages import (
    COUNTS,
    as_list,
    as_text,
    counts,
    is_text_parts,
    read_messages,
    read_tools,
    turn,
)
from lfc.data.cells import parse_cell
from lfc.data.fields import FieldNames, Fields, folded
from lfc.data.records import Cell, RecordError, excerpt
from lfc.data.text import shared_length


@dataclass(frozen=True)
class Conversation:
    """A record with `plain` can do without a template, and one with no `messages` takes none."""

    messages: list[Message]
    tools: Tools
    replies: list[int]  # the messages that are trained on
    plain: Pieces | None = None

    def is_marked_off(self) -> bool:
        return not self.replies and not any(counted for _, counted in self.plain or ())


def holds_pair(fields: Fields) -> bool:
    return fields.filled("chosen") or fields.filled("rejected") or holds_ranked(fields)


def holds_ranked(fields: Fields) -> bool:
    return fields.other("src") is not None and fields.other("sort") is not None


def holds_prompt(fields: Fields) -> bool:
    return fields.filled("prompt") or fields.filled("input")


def wrong_task(fields: Fields, task: str) -> RecordError | None:
    """The error for a record that lacks what `task` needs, if it would serve another task."""
    has_exchange = holds_prompt(fields) and fields.has("response")
    is_chat = fields.filled("messages") or has_exchange or shapes.holds_sources(fields)
    if task in ("pretrain", "sft") and holds_pair(fields):
        found, way = "a preference pair", "task=dpo or task=reward"
        if task == "sft" and fields.filled("chosen"):
            way += ", or train on the better replies with data.fields.response=chosen"
    elif task != "sft" and is_chat and not holds_pair(fields):
        found, way = "chat data, with no chosen and rejected replies", "task=sft"
        if task == "pretrain":
            found, way = "chat data", "task=sft, or name a field of plain text in data.fields.text"
    elif task != "pretrain" and fields.filled("text") and not holds_prompt(fields):
        found, way = "plain text", "task=pretrain"
    else:
        return None
    return RecordError(f"the record is {found}, but task is {task}; set {way}")


def lists_messages(cell: Cell, names: FieldNames) -> bool:
    parsed = parse_cell(cell)
    items = parsed if isinstance(parsed, list) else [parsed]
    return bool(items) and all(
        isinstance(item, dict) and any(names.messages.get(folded(str(k))) == "role" for k in item)
        for item in items
    )


def holds_messages(fields: Fields, name: str) -> bool:
    """A string is text, whatever it looks like. A table has only strings, so there it goes by
    whether the cell lists messages, and a reply's does only where its prompt's does."""
    value = fields.peek(name)
    if isinstance(value, Cell):
        if name == "response" and not any(holds_messages(fields, n) for n in ("prompt", "input")):
            return False
        return lists_messages(value, fields.names)
    return isinstance(value, list | dict) and not is_text_parts(value)


def read_turns(fields: Fields, name: str, role: str) -> list[Message]:
    """A field that holds either messages or the text of one message of this role."""
    if holds_messages(fields, name):
        return read_messages(fields.take(name), fields.names, fields.key(name))
    text, is_pair = as_text(fields.take(name), repr(fields.key(name))), fields.filled("rejected")
    if is_pair and shapes.is_transcript(text):
        if name != "prompt" and not holds_prompt(fields):
            return shapes.read_transcript(text)
        if name == "prompt" and text.rstrip().endswith(shapes.REPLY_HEADER):
            return shapes.read_transcript(text)[:-1]
    if role == "assistant" and is_pair and shapes.is_transcript(fields.peek("prompt")):
        text = text.removeprefix(" ")  # that of "Assistant: "
    return [turn(role, text)]


def is_bare(fields: Fields) -> bool:
    """Whether the record has nothing beside its prompt that only a template could place."""
    return not any(map(fields.filled, ("system", "history", "tools", "messages")))


def with_plain(fields: Fields, conversation: Conversation, reply: str) -> Conversation:
    """Adds the text for a base model: a prompt and its completion, joined as they are. An
    instruction is no start of its answer, so Alpaca's records need a template."""
    asked = [name for name in ("prompt", "input") if fields.filled(name)]
    if len(asked) != 1 or not is_bare(fields) or folded(fields.key(asked[0])) == "instruction":
        return conversation
    if any(holds_messages(fields, name) for name in (asked[0], reply)):
        return conversation
    prompt, completion = (as_text(fields.take(name), name) for name in (asked[0], reply))
    return replace(conversation, plain=[(prompt, False), (completion, True)])


def read_history(fields: Fields) -> list[Message]:
    items = as_list(fields.take("history"), "history")
    if all(isinstance(item, dict) for item in items):
        return read_messages(items, fields.names, "history")
    messages = []
    for pair in items:
        if not isinstance(pair, list) or len(pair) != 2:
            raise RecordError(f"history must hold [prompt, reply] pairs, but has {excerpt(pair)}")
        messages.append(turn("user", as_text(pair[0], "a prompt in history")))
        messages.append(turn("assistant", as_text(pair[1], "a reply in history")))
    return messages


def read_prompt(fields: Fields) -> list[Message]:
    """Alpaca's input follows its instruction, on a line of its own."""
    messages = read_turns(fields, "prompt", "user") if fields.filled("prompt") else []
    if not fields.filled("input"):
        return messages
    more = read_turns(fields, "input", "user")
    if messages and [message["role"] for message in [messages[-1], *more]] == ["user", "user"]:
        messages[-1]["content"] += "\n" + more.pop()["content"]
    return messages + more


def with_system(fields: Fields, messages: list[Message]) -> list[Message]:
    if not fields.filled("system"):
        return messages
    system = turn("system", as_text(fields.take("system"), repr(fields.key("system"))))
    if not messages or messages[0]["role"] != "system":
        return [system, *messages]
    if messages[0]["content"] != system["content"]:
        raise RecordError("the record has a system field and another system message; remove one")
    return messages


def make_conversation(fields: Fields, messages: list[Message], first_reply: int) -> Conversation:
    """Messages may count from `first_reply` on. Adds the record's system and tools."""
    if all(message["role"] != "assistant" for message in messages[first_reply:]):
        roles = excerpt([message["role"] for message in messages[first_reply:]])
        raise RecordError(
            f"the record has no reply of the assistant to train on; its roles are {roles}"
        )
    whole = with_system(fields, messages)
    first_reply += len(whole) - len(messages)
    replies = [index for index in range(first_reply, len(whole)) if counts(whole[index])]
    return Conversation(whole, read_tools(fields.take("tools")), replies)


def read_listed(fields: Fields) -> list[Message]:
    return read_messages(fields.take("messages"), fields.names, fields.key("messages"))


def read_text(fields: Fields) -> str:
    if "text" not in fields.names.mapping and (error := wrong_task(fields, "pretrain")):
        raise error
    if not fields.has("text"):
        raise fields.lacks("text", "pretraining needs text")
    return as_text(fields.take("text"), repr(fields.key("text")))


def read_question(fields: Fields) -> tuple[str | list[Message], Tools]:
    """What a model is to answer: a text if the record has no more than that, and else messages."""
    if fields.filled("messages"):
        messages = read_listed(fields)
    elif is_bare(fields) and not fields.filled("input") and isinstance(fields.peek("prompt"), str):
        return fields.take("prompt"), None
    else:
        messages = read_history(fields) + read_prompt(fields)
    return messages and with_system(fields, messages), read_tools(fields.take("tools"))


def follow(context: list[Message], response: list[Message]) -> list[Message]:
    """A response that has the user's turns too may be the whole conversation, as `chosen` is."""
    said = [(m["role"], m["content"]) for m in response]
    if not context or not response or response[0]["role"] not in ("system", "user"):
        return context + response
    if said[: len(context)] == [(m["role"], m["content"]) for m in context]:
        return context + response[len(context) :]
    if context[-1]["role"] == "assistant":
        return context + response
    has_system = response[0]["role"] == "system"
    return [m for m in context[:1] if m["role"] == "system" and not has_system] + response


def read_chat(fields: Fields) -> Conversation:
    if shapes.is_marked_bad(fields):
        return Conversation([], None, [])
    has_messages = fields.filled("messages")
    has_response = fields.filled("response") or (fields.has("response") and not has_messages)
    response_is_named = "response" in fields.names.mapping
    if has_response and holds_prompt(fields) and (response_is_named or not has_messages):
        history, prompt = read_history(fields), read_prompt(fields)
        # Alpaca's history is trained on. Replies within a prompt that is a list are not.
        context = [message | {COUNTS: False} for message in prompt]
        messages = history + follow(context, read_turns(fields, "response", "assistant"))
        return with_plain(fields, make_conversation(fields, messages, 0), "response")
    if has_messages:
        messages = read_listed(fields)
        if has_response and messages and messages[-1]["role"] != "assistant":
            messages = follow(messages, read_turns(fields, "response", "assistant"))
        return make_conversation(fields, messages, 0)
    if shapes.holds_sources(fields) and not holds_ranked(fields):
        return make_conversation(fields, shapes.read_sources(fields, 0), 0)
    if fields.other("segments"):
        return Conversation([], None, [], shapes.read_segments(fields))
    if has_response and not holds_ranked(fields):
        messages = read_turns(fields, "response", "assistant")
        if any(message["role"] == "user" for message in messages):
            return make_conversation(fields, messages, 0)
    missing = "response" if holds_prompt(fields) else "prompt"
    if "messages" in fields.names.mapping:
        missing = "messages"
    error = None if fields.names.mapping else wrong_task(fields, "sft")
    raise error or fields.lacks(missing, "sft needs messages, or a prompt and a response")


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
        prompt = shapes.read_sources(fields, 1)
        ranked = shapes.read_ranked(fields)
        return [make_conversation(fields, prompt + side, len(prompt)) for side in ranked]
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
    if not holds_prompt(fields) and is_bare(fields) and all(map(shapes.is_transcript, texts)):
        common = shared_length(texts[0], 0, texts[1])
        start = texts[0].rfind(shapes.REPLY_HEADER, 0, common) + len(shapes.REPLY_HEADER)
        return [
            replace(side, plain=[(text[:start], False), (text[start:], True)])
            for side, text in zip(sides, texts, strict=True)
        ]
    return [with_plain(fields, side, name) for side, name in zip(sides, names, strict=True)]
