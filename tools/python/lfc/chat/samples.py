"""Turns a conversation into token ids, and labels that count exactly its replies."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lfc.chat import Message
from lfc.chat.conversations import Conversation
from lfc.chat.loss_flags import Pieces
from lfc.chat.message_forms import THINKING_KEYS, THINKING_TEXT, one_call_each
from lfc.chat.messages import PIECES
from lfc.chat.replies import Layout, ReplyFinder
from lfc.chat.templates import ChatTemplate, no_template
from lfc.data.images import Image, ImageProcessor
from lfc.data.records import RecordError, check_unicode, excerpt
from lfc.data.report import Event, Report
from lfc.data.token_files import NOT_COUNTED
from lfc.data.tokenization import encode_with_offsets
from lfc.data.vocabulary import Vocabulary, lacking_start

Span = tuple[int, int]  # of characters


@dataclass(frozen=True)
class Sample:
    ids: NDArray[np.int32]
    labels: NDArray[np.int32]  # unshifted: the token to predict there, or NOT_COUNTED
    images: tuple[tuple[Image, int], ...] = ()  # each with its first token

    def counted(self) -> int:
        """Nothing precedes the first token, so it is never a target."""
        return int(np.count_nonzero(self.labels[1:] != NOT_COUNTED))

    def cut(self, length: int) -> "Sample":
        """No image is cut, nor comes last: a sample's last token is no input."""
        for image, first in self.images:
            if first < length <= first + image.tokens:
                length = first
        kept = tuple((image, first) for image, first in self.images if first < length)
        return Sample(self.ids[:length], self.labels[:length], kept)

    def between(self, start: list[int], end: list[int]) -> "Sample":
        """With these tokens around it, of which those of `end` count."""
        first, last = np.array(start, np.int32), np.array(end, np.int32)
        labels = [np.full_like(first, NOT_COUNTED), self.labels, last]
        return Sample(np.concatenate([first, self.ids, last]), np.concatenate(labels))

    def with_images(self, processor: ImageProcessor, images: list[Image]) -> "Sample":
        counts = processor.repeats(self.ids, images)
        firsts = (np.cumsum(counts) - counts)[self.ids == processor.token].tolist()
        placed = tuple(zip(images, firsts, strict=True))
        return Sample(np.repeat(self.ids, counts), np.repeat(self.labels, counts), placed)


def removed_part(text: str, written: str) -> str:
    """The text, less the start and the end that are found in what was written."""

    def longest_start(text: str, written: str) -> int:
        return bisect_left(range(len(text)), True, key=lambda n: text[: n + 1] not in written)

    # A short match is chance, such as the "<" that a removed tag shares with a stop token.
    start, end = longest_start(text, written), longest_start(text[::-1], written[::-1])
    start, end = (length if length >= 4 else 0 for length in (start, end))
    return text[start : len(text) - end] or text[start:]


def spans_of(pieces: Pieces, start: int, counted: bool) -> list[Span]:
    """Of the pieces that count, or of those that do not, when the first is at `start`."""
    spans = []
    for text, counts in pieces:
        if text and counts == counted:
            spans.append((start, start + len(text)))
        start += len(text)
    return spans


def flagged_spans(layout: Layout, index: int, message: Message, span: Span | None) -> list[Span]:
    """What counts of a message with flags: a reply's `span` less the pieces that are marked off,
    or for another role, which has no span, the pieces of its text that are marked on."""
    content = message["content"]
    first, last = span or (0, layout.anchors[index].position if index in layout.anchors else 0)
    found = layout.text.rfind(content.strip(), first, last)
    if found < 0:
        raise RecordError(
            f"message {index + 1} has flags on its text, but the template rewrites that text, so "
            "they cannot be placed; remove the flags, or change data.template"
        )
    if not span:
        first = found
    start = found - (len(content) - len(content.lstrip()))
    spans = []
    for begin, end in spans_of(message.get(PIECES, []), start, False):
        spans.append((first, min(begin, last)))
        # The template may have trimmed white space, and what closes the reply still counts.
        trimmed = not layout.text.startswith(content[found - start :], found)
        first = max(first, min(end, found + len(content.strip())) if trimmed else end)
    return [(begin, end) for begin, end in [*spans, (first, last)] if begin < end]


class SampleEncoder:
    """Without a template, it takes only records that are plain text. `generates` is false for a
    reward model, which scores the template's text as it is and needs no stop token."""

    def __init__(
        self,
        model: Path,
        template: ChatTemplate | None,
        images: ImageProcessor | None = None,
        generates: bool = True,
    ) -> None:
        self.model, self.template, self.images, self.generates = model, template, images, generates
        self.vocabulary = Vocabulary(model)
        self.tokenizer, self.added = self.vocabulary.tokenizer, self.vocabulary.added
        # The template writes all special tokens, and a post-processor would trim the offsets.
        self.tokenizer.post_processor = None
        self.stops = [self.added[n].content for n in self.vocabulary.stop_ids if n in self.added]
        self.specials = list(self.vocabulary.special)
        if images and template:
            template.take_images(images.written(self.tokenizer))

    @cached_property
    def finder(self) -> ReplyFinder:
        if not self.template:
            raise no_template(self.model)
        return ReplyFinder(self.template, self.stops, self.specials + self.stops)

    @cached_property
    def closers(self) -> tuple[str, ...]:
        """What a reply may end with. `lfc generate` and an export also stop at the special token
        with which the template closes one."""
        ending = self.finder.ending
        has_own = ending is None or self.finder.specials.match(ending.lstrip())
        return tuple(self.stops + (self.specials if has_own else []))

    def stop_warning(self) -> str | None:
        ending = self.finder.ending if self.template else None
        if not ending or self.finder.stops.search(ending) or not ending.endswith(self.closers):
            return None
        return (
            f"the template ends a reply with {ending!r}, and the model's files stop it only at "
            f"{', '.join(self.stops) or 'a limit'}; lfc generate and lfc export add that stop token"
        )

    def split(self, conversation: Conversation, place: str, report: Report) -> list[Conversation]:
        """Many templates keep only the latest thinking. A reply that would lose its own counts
        instead in a conversation that ends with it, which is how it was generated."""
        parts = [self._with_calls_apart(conversation)]
        while conversation.messages and self.template:
            whole = parts[0]
            lost = [n for n in self.finder.displaced(whole) if n + 1 < len(whole.messages)]
            while lost:  # but for those that are no better off as the last message
                earlier = replace(whole, messages=whole.messages[: lost[-1] + 1], replies=lost)
                if lost[-1] not in self.finder.displaced(earlier):
                    break
                lost = lost[:-1]
            if not lost:
                break
            parts[:1] = earlier, replace(whole, replies=[n for n in whole.replies if n not in lost])
        parts = [part for part in parts if not part.is_marked_off()]
        if len(parts) > 1:
            report.note(Event.SPLIT, place)
        return parts

    def encode(self, conversation: Conversation, place: str, report: Report) -> Sample:
        if conversation.plain is not None and not (self.template and conversation.messages):
            return self._encode_plain(conversation.plain)
        conversation = self._without_own_stops(self._with_calls_apart(conversation))
        if lost := self.finder.lost_thinking(conversation):
            report.note(Event.THINKING_REMOVED, place, len(lost))
            kept = [index for index in conversation.replies if index not in lost]
            conversation = replace(conversation, replies=kept)
        layout = self.finder.lay_out(conversation)
        replies = self._note_losses(conversation, layout, place, report)
        spans = []
        for index in conversation.replies:
            message = conversation.messages[index]
            if message["role"] != "assistant" or (index in replies and PIECES in message):
                spans += flagged_spans(layout, index, message, replies.get(index))
            elif index in replies:
                spans.append(replies[index])

        if replies and self.generates:
            start, end = replies[last := max(replies)]
            if not layout.text[start:end].rstrip().endswith(self.closers):
                sample = self._encode_text(layout.text[:end], spans, layout.stops)
                role = "tool" if "tool_calls" in conversation.messages[last] else "user"
                header = self.finder.next_header(role)
                stop = self.tokenizer.token_to_id(header) if header else None
                return sample.between([], [self.vocabulary.end_of_text if stop is None else stop])
        return self._encode_text(layout.text, spans, layout.stops)

    def _encode_plain(self, pieces: Pieces) -> Sample:
        sample = self._encode_text("".join(text for text, _ in pieces), spans_of(pieces, 0, True))
        before, end = self.vocabulary.before, self.vocabulary.end_of_text
        start = lacking_start(before, sample.ids[: len(before)].tolist())
        counted = np.flatnonzero(sample.labels != NOT_COUNTED)
        if not pieces[-1][1] and counted.size and sample.ids[counted[-1]] == end:
            return sample.between(start, [])
        return sample.between(start, self.vocabulary.lacking_end(sample.ids[-4:].tolist(), [end]))

    def _encode_text(
        self, text: str, spans: list[Span], stops: dict[int, str] | None = None
    ) -> Sample:
        check_unicode(text)
        ids, offsets = encode_with_offsets(self.tokenizer, text)
        labels = np.full_like(ids, NOT_COUNTED)
        for start, end in spans:
            # Each token that holds any of these characters.
            first = bisect_right(offsets, start, key=itemgetter(1))
            last = bisect_left(offsets, end, key=itemgetter(0))
            if first < last and ids[first] in self.added:
                begin, stop = offsets[first]
                if begin < start and not text[start:stop].strip():
                    first += 1  # a header's token, which swallows the white space after it
            labels[first:last] = ids[first:last]
        for position, stop_token in (stops or {}).items():
            at = bisect_right(offsets, position, key=itemgetter(1))
            target = self.tokenizer.token_to_id(stop_token)
            if target is not None and at < len(ids) and labels[at] != NOT_COUNTED:
                labels[at] = target
        return Sample(ids, labels)

    def _with_calls_apart(self, conversation: Conversation) -> Conversation:
        """Each call is a reply of its own, if the template would drop all but the first."""
        is_parallel = any(len(m.get("tool_calls", ())) > 1 for m in conversation.messages)
        if not (
            is_parallel and self.finder.template.forms(conversation.tools).drops_parallel_calls
        ):
            return conversation
        apart = list(one_call_each(conversation.messages))
        replies = [n for n, (source, _) in enumerate(apart) if source in conversation.replies]
        return replace(conversation, messages=[message for _, message in apart], replies=replies)

    def _without_own_stops(self, conversation: Conversation) -> Conversation:
        """A reply that ends with the token that the template will put after it would have two."""
        ending = (self.finder.ending or "").strip()
        if ending not in self.closers:
            return conversation
        messages = [
            m | {"content": m["content"].rstrip().removesuffix(ending)}
            if m["role"] == "assistant" and m["content"].rstrip().endswith(ending)
            else m
            for m in conversation.messages
        ]
        return replace(conversation, messages=messages)

    def _note_losses(
        self, conversation: Conversation, layout: Layout, place: str, report: Report
    ) -> dict[int, Span]:
        """Reports what the template left out, and returns the spans of the replies that remain."""
        if conversation.tools and "tools" not in self.finder.template.names:
            report.note(Event.TOOLS_REMOVED, place)
        for index, message in enumerate(conversation.messages):
            is_lost = index not in layout.anchors and message["content"].strip()
            if is_lost and message["role"] != "assistant":
                report.note(Event.MESSAGE_REMOVED, f"{place}: {excerpt(message['content'])}")

        spans = {}
        for index in conversation.replies:
            reply = conversation.messages[index]
            if reply["role"] != "assistant":
                continue
            start, end = layout.spans.get(index, (0, 0))
            written = layout.text[start:end]
            parts = [reply.get(key) for key in (*THINKING_KEYS, "content")]
            texts = [text for text in parts if isinstance(text, str) and text.strip()]
            if found := THINKING_TEXT.match(reply["content"]):  # its tags may be the template's now
                texts[-1:] = filter(str.strip, (found[1], reply["content"][found.end() :]))
            if changed := [text.strip() for text in texts if text.strip() not in written]:
                lost = excerpt(removed_part(changed[0], written))
                report.note(Event.REPLY_CHANGED, f"{place}: {lost}")
            elif texts and not found and reply["content"] not in written:
                report.note(Event.REPLY_TRIMMED, place)

            names = [call["function"]["name"] for call in reply.get("tool_calls", ())]
            if lost_calls := [name for name in names if name not in written]:
                report.note(Event.CALL_REMOVED, f"{place}: {lost_calls[0]}", len(lost_calls))
                if not texts and lost_calls == names:
                    continue  # its bare stop token would teach the model to say nothing
            elif not texts and not names and written:
                report.note(Event.EMPTY_REPLY, place)
            if start < end:
                spans[index] = start, end
        return spans
