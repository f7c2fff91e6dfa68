"""Turns a conversation into token ids, and labels that count exactly its replies."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lfc.conversations import Conversation, turn
from lfc.images import Image, ImageProcessor
from lfc.long_texts import encode_with_offsets
from lfc.megatron import NOT_COUNTED
from lfc.messages import with_parsed_arguments
from lfc.replies import Layout, ReplyFinder
from lfc.report import Event, Report
from lfc.rows import check_unicode, excerpt
from lfc.special_tokens import apply_tokenizer_config, stop_tokens
from lfc.templates import ChatTemplate, TemplateRefusal
from lfc.tokenization import load_tokenizer

THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Sample:
    ids: NDArray[np.int32]
    labels: NDArray[np.int32]  # unshifted: the id where it counts, else NOT_COUNTED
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

    def with_images(self, processor: ImageProcessor, images: list[Image]) -> "Sample":
        counts = processor.repeats(self.ids, images)
        firsts = (np.cumsum(counts) - counts)[self.ids == processor.token].tolist()
        placed = tuple(zip(images, firsts, strict=True))
        return Sample(np.repeat(self.ids, counts), np.repeat(self.labels, counts), placed)


def removed_part(text: str, written: str) -> str:
    """The text, less the start and the end that are found in what was written."""

    def longest_start(text: str, written: str) -> int:
        low, high = 0, len(text)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if text[:middle] in written else (low, middle - 1)
        return low

    # A short match is chance, such as the "<" that a removed tag shares with a stop token.
    start, end = longest_start(text, written), longest_start(text[::-1], written[::-1])
    start, end = (length if length >= 4 else 0 for length in (start, end))
    return text[start : len(text) - end] or text[start:]


def writes_call(template: ChatTemplate, content: str | None) -> bool:
    """Most templates need a call's content to be a string, but DeepSeek-R1's needs null."""
    call = {"type": "function", "function": {"name": "trial_call", "arguments": "{}"}}
    reply = {"role": "assistant", "content": content, "tool_calls": [call]}
    try:
        return "trial_call" in template.render([turn("user", "Hello"), reply])
    except TemplateRefusal:
        return False


class SampleEncoder:
    def __init__(
        self, model: Path, template: ChatTemplate, images: ImageProcessor | None = None
    ) -> None:
        self.template, self.images = template, images
        self.tokenizer = load_tokenizer(model)
        apply_tokenizer_config(self.tokenizer, model)
        # The template writes all special tokens, and a post-processor would trim the offsets.
        self.tokenizer.post_processor = None
        if images:
            template.take_images(images.written(self.tokenizer))
        self.added = self.tokenizer.get_added_tokens_decoder()
        self.stops = stop_tokens(self.tokenizer, model)
        specials = [token.content for token in self.added.values() if token.special]
        self.finder = ReplyFinder(template, self.stops, specials + self.stops)
        self.calls_need_null = writes_call(template, None) and not writes_call(template, "")

    def stop_warning(self) -> str | None:
        ending = self.finder.ending
        if ending is None or self.finder.stops.search(ending):
            return None
        return (
            f"the template ends a reply with {repr(ending) if ending else 'nothing'}, and the "
            f"model stops only at {', '.join(self.stops) or 'a limit'}; generation will need a "
            "stop string, unless the template writes eos_token after each reply"
        )

    def encode(self, conversation: Conversation, place: str, report: Report) -> Sample:
        layout = self._lay_out(conversation)
        check_unicode(layout.text)
        spans = self._note_losses(conversation, layout, place, report)

        ids, offsets = encode_with_offsets(self.tokenizer, layout.text)
        labels = np.full_like(ids, NOT_COUNTED)
        for start, end in spans:
            # Each token that holds any of these characters.
            first = bisect_right(offsets, start, key=itemgetter(1))
            last = bisect_left(offsets, end, key=itemgetter(0))
            if first < last and ids[first] in self.added:
                begin, stop = offsets[first]
                if begin < start and not layout.text[start:stop].strip():
                    first += 1  # a header's token, which swallows the white space after it
            labels[first:last] = ids[first:last]
        return Sample(ids, labels)

    def _lay_out(self, conversation: Conversation) -> Layout:
        """Most templates take a call's arguments as an object, and some only as OpenAI's string."""
        if self.calls_need_null:
            messages = [
                m | {"content": m["content"] or None} if "tool_calls" in m else m
                for m in conversation.messages
            ]
            conversation = replace(conversation, messages=messages)
        parsed = [with_parsed_arguments(message) for message in conversation.messages]
        try:
            return self.finder.lay_out(replace(conversation, messages=parsed))
        except TemplateRefusal:
            if parsed == conversation.messages:
                raise
        return self.finder.lay_out(conversation)

    def _note_losses(
        self, conversation: Conversation, layout: Layout, place: str, report: Report
    ) -> list[tuple[int, int]]:
        """Reports what the template left out, and returns the spans of the replies that remain."""
        if conversation.tools and "tools" not in self.template.names:
            report.note(Event.TOOLS_REMOVED, place)
        for index, message in enumerate(conversation.messages):
            is_lost = index not in layout.anchors and message["content"].strip()
            if is_lost and message["role"] != "assistant":
                report.note(Event.MESSAGE_REMOVED, f"{place}: {excerpt(message['content'])}")

        spans = []
        for index in conversation.replies:
            reply = conversation.messages[index]
            start, end = layout.spans.get(index, (0, 0))
            written = layout.text[start:end]
            parts = [reply.get(key) for key in (*THINKING_KEYS, "content")]
            texts = [text for text in parts if isinstance(text, str) and text.strip()]
            if changed := [text.strip() for text in texts if text.strip() not in written]:
                lost = excerpt(removed_part(changed[0], written))
                report.note(Event.REPLY_CHANGED, f"{place}: {lost}")
            elif texts and reply["content"] not in written:
                report.note(Event.REPLY_TRIMMED, place)

            names = [call["function"]["name"] for call in reply.get("tool_calls", ())]
            if lost_calls := [name for name in names if name not in written]:
                report.note(Event.CALL_REMOVED, f"{place}: {lost_calls[0]}", len(lost_calls))
                if not texts and lost_calls == names:
                    continue  # its bare stop token would teach the model to say nothing
            elif not texts and not names and written:
                report.note(Event.EMPTY_REPLY, place)
            if start < end:
                spans.append((start, end))
        return spans
