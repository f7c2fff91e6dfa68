"""Gives a template calls and thinking in the form that it takes, whichever form the file had.

Templates disagree on whether a call's arguments are an object or a string, on whether its content
is empty or null, on how many calls a reply holds, and on where thinking is. Each habit is found by
rendering a trial conversation.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from lfc.chat import Message
from lfc.data.records import RecordError, excerpt

THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
# The opening tag may be absent, since some generation prompts write it.
THINKING_TEXT = re.compile(
    r"(?:\s*(?:<(?:\w+:)?think(?:ing)?>|\[THINK\]))?(.*?)(</(?:\w+:)?think(?:ing)?>|\[/THINK\])",
    re.DOTALL,
)
TRIAL = "7305918264"
HIDDEN_TAG = "61940283755928406137"  # stands for </think> before a template that would cut there


def thinking_key(message: Message) -> str | None:
    filled = (k for k in THINKING_KEYS if isinstance(message.get(k), str) and message[k].strip())
    return next(filled, None)


def with_thinking_marked(message: Message, mark: str) -> Message | None:
    """None if the message has no thinking."""
    if thinking_key(message):
        return message | {k: f"{message[k]}{mark}" for k in THINKING_KEYS if message.get(k)}
    content = message["content"]
    if (found := THINKING_TEXT.match(content)) and found[1].strip():
        return message | {"content": content[: found.end(1)] + mark + content[found.end(1) :]}
    return None


def with_text_as_thinking(message: Message) -> Message:
    """What is said before a call, for a template that takes that or thinking, but not both."""
    key = thinking_key(message)
    if not (key and message.get("tool_calls") and message["content"]):
        return message
    thinking = f"{message[key]}\n\n{message['content']}"
    return message | {"content": ""} | {k: thinking for k in THINKING_KEYS if k in message}


def one_call_each(messages: Sequence[Message]) -> Iterator[tuple[int, Message]]:
    """Parallel calls as a reply each, followed by its result. Each comes with its source's index.
    Results go by id, else by order; if they are not one for each call, they follow the last."""
    done = 0
    for index, message in enumerate(messages):
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            if index >= done:
                yield index, message
            continue
        following = range(index + 1, len(messages))
        results = list(takewhile(lambda n: messages[n]["role"] == "tool", following))
        if len(results) == len(calls):
            done = results[-1] + 1
            by_id = {messages[n].get("tool_call_id"): n for n in results}
            if len(by_id) == len(calls) and by_id.keys() == {call.get("id") for call in calls}:
                results = [by_id[call.get("id")] for call in calls]
        for number, call in enumerate(calls):
            reply = {"role": "assistant", "content": ""} if number else message
            yield index, reply | {"tool_calls": [call]}
            if done > index:
                yield results[number], messages[results[number]]


def as_object(function: dict[str, Any]) -> object:
    arguments = function["arguments"]
    if not isinstance(arguments, str):
        return arguments
    try:
        return json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise RecordError(
            f"the arguments of the call to {function['name']} must be JSON, but are "
            f"{excerpt(arguments)} ({error})"
        ) from error


def as_string(function: dict[str, Any]) -> object:
    value, given = as_object(function), function["arguments"]
    if isinstance(given, str) and given.strip():
        return given
    return json.dumps(value, ensure_ascii=False, default=str)


ArgumentForm = Callable[[dict[str, Any]], object]


def with_calls(message: Message, form: ArgumentForm, empty: str | None) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": form(call["function"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls, "content": message["content"] or empty}


class MessageForms:
    """`render` gives a conversation's text, or none if the template refuses it."""

    def __init__(self, render: Callable[[list[Message]], str], source: str) -> None:
        self._render, self._source = render, source

    def _answer(self, **reply: object) -> str:
        return self._render([{"role": "user", "content": "Hello"}, {"role": "assistant", **reply}])

    def _call(self, form: ArgumentForm, empty: str | None, count: int = 1, **reply: object) -> str:
        function = {"name": f"f{TRIAL}", "arguments": {"trial": 1}}
        calls = [
            {"id": f"trial000{n}", "type": "function", "function": function} for n in range(count)
        ]
        return self._answer(
            **with_calls({"content": "", "tool_calls": calls}, form, empty), **reply
        )

    def _best_call(self, count: int = 1, **reply: object) -> str:
        texts = (self._call(f, self._empty_content, count, **reply) for f in self._argument_forms)
        return next(filter(None, texts), "")

    @cached_property
    def drops_parallel_calls(self) -> bool:
        """gpt-oss's writes only a reply's first call."""
        return 0 < self._best_call().count(TRIAL) == self._best_call(2).count(TRIAL)

    @cached_property
    def _empty_content(self) -> str | None:
        """Most templates need a call's content to be a string, but DeepSeek-R1's needs null."""
        for empty in "", None:
            if any(TRIAL in self._call(form, empty) for form in (as_object, as_string)):
                return empty
        return ""

    @cached_property
    def _argument_forms(self) -> list[ArgumentForm]:
        """Most templates would quote a string, and some would print an object as Python does."""
        prints_python = "{'trial': 1}" in self._call(as_object, self._empty_content)
        return [as_string] if prints_python else [as_object, as_string]

    @cached_property
    def _thinking_key(self) -> str | None:
        written = (k for k in THINKING_KEYS if TRIAL in self._answer(content="a", **{k: TRIAL}))
        return next(written, None)

    @cached_property
    def _call_thinking_key(self) -> str | None:
        """Gemma 4's first template has thinking only before a call."""
        written = (k for k in THINKING_KEYS if HIDDEN_TAG in self._best_call(1, **{k: HIDDEN_TAG}))
        return self._thinking_key or next(written, None)

    @cached_property
    def _cuts_thinking(self) -> bool:
        """Even from the last reply, as DeepSeek-R1's does, which was written only for prompts."""
        text = self._answer(content=f"<think>{TRIAL}</think>a")
        return bool(text) and TRIAL not in text

    def _with_thinking(self, message: Message, is_last: bool) -> Message:
        if message["role"] != "assistant":
            return message
        own_key = self._call_thinking_key if message.get("tool_calls") else self._thinking_key
        found = THINKING_TEXT.match(message["content"])
        key = thinking_key(message)
        if found and found.start(1) and own_key and not key and found[2] not in self._source:
            # Another model's tags, which would stay as text.
            moved = {own_key: found[1].strip()} if found[1].strip() else {}
            return message | moved | {"content": message["content"][found.end() :].lstrip()}
        if key:
            if own_key:
                return message | {own_key: message[key]}
            if "</think>" in self._source and "</think>" not in message["content"]:
                thinking = f"<think>\n{message[key].strip()}\n</think>\n\n"
                message = message | {"content": thinking + message["content"]}
        if is_last and "</think>" in message["content"] and self._cuts_thinking:
            return message | {"content": message["content"].replace("</think>", HIDDEN_TAG)}
        return message

    def candidates(self, messages: Sequence[Message]) -> Iterator[list[Message]]:
        """The conversation in each form that may suit, the best first."""
        given = [self._with_thinking(m, n == len(messages)) for n, m in enumerate(messages, 1)]
        if not any(message.get("tool_calls") for message in given):
            yield given
            return
        if self.drops_parallel_calls:
            given = [message for _, message in one_call_each(given)]
        merged = [with_text_as_thinking(message) for message in given]
        for version in [given] if merged == given else [given, merged]:
            for form in self._argument_forms:
                yield [with_calls(message, form, self._empty_content) for message in version]
