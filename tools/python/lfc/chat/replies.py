"""Finds the replies in a rendered conversation, whatever the template.

Searching for a reply's text fails when the template trims or rewrites it, or when the user said the
same. Rendering the conversation turn by turn fails when the template treats the last turn in its
own way, as those do that drop earlier thinking or move the system message. So the template is asked
only what it writes *after* a given message, which stays the same in all those cases:

1. A mark is put at the end of each message's text. Where the marks come out in the rendering are
   the messages' anchors. A message whose mark does not come out was left out by the template.
2. A reply starts after the anchor before it and its opening: what the template writes after that
   anchor when it is asked for a generation prompt. If there is no such prompt, or the conversation
   does not go on with it, the opening is what it writes before a placeholder reply.
3. A reply ends after its own anchor and its closing: what the template writes after that anchor
   when the reply is the last message, up to the stop token.

    <|im_start|>user\\nHi<|im_end|>\\n<|im_start|>assistant\\nHello<|im_end|>\\n
                       ^--------------- opening ----------^    ^ closing ^
                     anchor                              start anchor   end

Marks never reach the tokenizer: positions are those of the conversation's own rendering.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from lfc.chat import Message
from lfc.chat.conversations import Conversation
from lfc.chat.message_forms import with_thinking_marked
from lfc.chat.messages import turn
from lfc.chat.templates import ChatTemplate, TemplateRefusal
from lfc.data.records import RecordError
from lfc.data.text import shared_length

# Digits pass unchanged through escaping, trimming and changes of case.
MARK_START, MARK_END = "7305918264097153", "8462075319"
MARKS = re.compile(f"{MARK_START}([0-9]{{9}}){MARK_END}")
OPEN_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")


def mark(index: int) -> str:
    return f"{MARK_START}{index:09}{MARK_END}"


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def marked_forms(message: Message, index: int) -> Iterator[tuple[Message, bool]]:
    """Ways to mark a message, the best first, and whether each keeps what precedes the mark."""
    if "tool_calls" in message:
        *others, last = message["tool_calls"]
        function = last["function"] | {"name": last["function"]["name"] + mark(index)}
        yield message | {"tool_calls": [*others, last | {"function": function}]}, True
    content = message["content"] or ""
    end = len(content.rstrip())
    yield message | {"content": content[:end] + mark(index) + content[end:]}, True
    yield message | {"content": mark(index)}, False


@dataclass(frozen=True)
class Anchor:
    index: int
    position: int
    marked: Message


@dataclass(frozen=True)
class Layout:
    text: str
    spans: dict[int, tuple[int, int]]  # each reply's characters, with its stop token
    anchors: dict[int, Anchor]  # of the messages that the template wrote
    # By the position of a closing token that only history has, the one that the model writes there.
    stops: dict[int, str]


class ReplyFinder:
    """`ending` is what closes a plain reply and counts with it, such as `<|im_end|>`."""

    def __init__(self, template: ChatTemplate, stops: list[str], specials: list[str]) -> None:
        self.template = template
        self.stops, self.specials = any_of(stops), any_of(specials)
        self.next_header = cache(self._next_header)
        question = [turn("user", "Hello")]
        try:
            self.has_prompt = template.render(question, None, True) != template.render(question)
            answered = template.render([*question, turn("assistant", mark(1))])
        except TemplateRefusal:  # it may need what every record has, such as a system message
            self.has_prompt = "add_generation_prompt" in template.names
            self.ending: str | None = None
            self.trailer = ""
            return
        closing = answered.partition(mark(1))[2]
        stop = self.stops.search(closing)
        if not stop and not self.has_prompt:  # it may always end with the next reply's header
            stop = self.specials.search(closing)
        self.ending = closing[: stop.end()] if stop else closing.rstrip() or closing
        self.trailer = closing[len(self.ending) :]

    def lay_out(self, conversation: Conversation) -> Layout:
        text = self.template.render(conversation.messages, conversation.tools)
        anchors = self._all_anchors(conversation, text)
        for index in range(len(conversation.messages)):
            if index not in anchors and (anchor := self._one_anchor(conversation, text, index)):
                anchors[index] = anchor
        layout = Layout(text, {}, anchors, {})
        for index in conversation.replies:
            if index in anchors and conversation.messages[index]["role"] == "assistant":
                start = self._start(conversation, text, anchors, anchors[index])
                layout.spans[index] = start, self._end(conversation, layout, anchors[index])
        return layout

    def displaced(self, conversation: Conversation) -> list[int]:
        """The replies that are not written as they were generated: their thinking is gone, or the
        text beside their calls is, or it comes after the results."""
        messages, lost = conversation.messages, self.lost_thinking(conversation)
        calling = (n for n in conversation.replies if "tool_calls" in messages[n])
        if not (speaking := [n for n in calling if messages[n]["content"].strip()]):
            return lost
        marked = [m | {"content": m["content"] + mark(n)} for n, m in enumerate(messages)]
        text = self.template.attempt(marked, conversation.tools) or ""
        for index in speaking:
            own, following = text.find(mark(index)), text.find(mark(index + 1))
            if text and (own < 0 or 0 <= following < own):
                lost.append(index)
        return sorted(set(lost))

    def lost_thinking(self, conversation: Conversation) -> list[int]:
        """The replies that had thinking, and are written without it."""
        messages = conversation.messages
        marked = {
            index: message
            for index in conversation.replies
            if messages[index]["role"] == "assistant"
            and (message := with_thinking_marked(messages[index], mark(index)))
        }
        if not marked:
            return []
        changed = [marked.get(index, message) for index, message in enumerate(messages)]
        text = self.template.render(changed, conversation.tools)
        return [index for index in marked if mark(index) not in text]

    def _next_header(self, role: str) -> str | None:
        """The stop token with which a turn of this role begins, where nothing closes a reply."""
        messages = [turn("user", "Hello"), turn("assistant", mark(1)), turn(role, "Hello")]
        following = (self.template.attempt(messages) or "").partition(mark(1))[2]
        stop = self.stops.match(following.lstrip())
        return stop[0] if stop else None

    def _all_anchors(self, conversation: Conversation, text: str) -> dict[int, Anchor]:
        """In one rendering. None are found if the marks change what the template does."""
        marked = [next(marked_forms(m, i))[0] for i, m in enumerate(conversation.messages)]
        parts = MARKS.split(self.template.attempt(marked, conversation.tools) or "")
        if "".join(parts[::2]) != text:
            return {}
        anchors: dict[int, Anchor] = {}
        position = 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            position += len(before)
            anchors.setdefault(int(number), Anchor(int(number), position, marked[int(number)]))
        return anchors

    def _one_anchor(self, conversation: Conversation, text: str, index: int) -> Anchor | None:
        messages = conversation.messages
        for marked, keeps_start in marked_forms(messages[index], index):
            changed = [*messages[:index], marked, *messages[index + 1 :]]
            rendered = self.template.attempt(changed, conversation.tools) or ""
            before, found, after = rendered.partition(mark(index))
            if found and text.endswith(after := MARKS.sub("", after)):
                return Anchor(index, len(text) - len(after), marked)
            if found and keeps_start and text.startswith(before):
                return Anchor(index, len(before), marked)
        return None

    def _written_after(
        self, conversation: Conversation, anchor: Anchor | None, messages: list[Message], ask: bool
    ) -> str | None:
        """What follows the anchor when just these messages are rendered, if that can be told."""
        if anchor:
            messages = [*messages[: anchor.index], anchor.marked, *messages[anchor.index + 1 :]]
        rendered = self.template.attempt(messages, conversation.tools, ask)
        if rendered is None or not anchor:
            return rendered
        _, found, after = rendered.partition(mark(anchor.index))
        return after.replace(found, "") if found else None

    def _start(
        self, conversation: Conversation, text: str, anchors: dict[int, Anchor], reply: Anchor
    ) -> int:
        earlier = (a for a in anchors.values() if a.index < reply.index)
        earlier = (a for a in earlier if a.position <= reply.position)
        previous = max(earlier, key=lambda anchor: (anchor.position, anchor.index), default=None)
        position = previous.position if previous else 0
        before = conversation.messages[: reply.index]

        opening = None
        if self.has_prompt:
            opening = self._written_after(conversation, previous, before, True)
        if opening is None or not text.startswith(opening, position):
            placeholder = [*before, turn("assistant", mark(reply.index))]
            written = self._written_after(conversation, previous, placeholder, False) or ""
            opening, found, _ = written.partition(mark(reply.index))
            if not found:
                raise self._lost(reply, "starts")
        start = position + shared_length(text, position, opening)
        if start < position + len(opening) and (tag := OPEN_TAG.search(text, position, start)):
            start = tag.start()  # the "<t" that <think> and <tool_call> share by chance

        # The opening may run on into the reply's own text, as when both have a <think>.
        content = (conversation.messages[reply.index]["content"] or "").strip()
        if text.endswith(content, position, reply.position):
            start = min(start, reply.position - len(content))
        return min(start, reply.position)

    def _end(self, conversation: Conversation, layout: Layout, reply: Anchor) -> int:
        text, anchors = layout.text, layout.anchors
        closing: str | None = text[reply.position :]
        if reply.index + 1 < len(conversation.messages):
            so_far = conversation.messages[: reply.index + 1]
            closing = self._written_after(conversation, reply, so_far, False)
        if closing is None:
            raise self._lost(reply, "ends")
        if self.ending is None:
            closing = closing.rstrip() or closing
        closing = closing.removesuffix(self.trailer)
        end = reply.position + shared_length(text, reply.position, closing)

        if end < reply.position + len(closing):
            # Only the last turn closes so. This one ends with a special token of its own.
            later = (a.position for a in anchors.values() if a.position > reply.position)
            tokens = list(self.specials.finditer(text, reply.position, min(later, default=end)))
            shared = [token for token in tokens if token.end() <= end]
            if shared or not tokens:
                return shared[-1].end() if shared else end
            last = self.specials.match(closing, tokens[0].start() - reply.position)
            if last and not self.stops.match(tokens[0][0]):
                layout.stops[tokens[0].start()] = last[0]
            return tokens[0].end()
        if not self.stops.search(closing) and (stop := self.stops.match(text, end)):
            return stop.end()  # the next turn's first token is what stops the model
        return end

    def _lost(self, reply: Anchor, verb: str) -> RecordError:
        return RecordError(
            f"lfc cannot tell where message {reply.index + 1}, a reply, {verb}: the chat template "
            f"in {self.template.origin} does not render the conversation up to it. Set "
            "data.template to one that does"
        )
