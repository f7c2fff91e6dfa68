"""Reads the prompts of `lfc generate`, and turns them into tokens."""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lfc import InputError, errors_at
from lfc.chat import Message, Tools
from lfc.chat.conversations import read_question
from lfc.chat.image_parts import LISTS, RecordImages
from lfc.chat.messages import turn
from lfc.chat.templates import ChatTemplate
from lfc.data.fields import FieldNames, Fields, folded, is_blank
from lfc.data.formats import ENDINGS, ending_of
from lfc.data.images import Image, ImageProcessor, Source, check_budget, find_source
from lfc.data.json_records import read_json
from lfc.data.records import BrokenRecord, Format, RecordError, check_unicode
from lfc.data.text import CONVERT, read_whole
from lfc.data.vocabulary import Vocabulary
from lfc.generate import Request

FIELDS_ADVICE = re.compile(r"; [^;]*data\.fields\..*")


@dataclass(frozen=True)
class Prompt:
    place: str  # for messages
    content: str | list[Message]
    tools: Tools = None
    images: list[Source] = field(default_factory=list)  # those that `content` has tags for

    def messages(self) -> list[Message]:
        return [turn("user", self.content)] if isinstance(self.content, str) else self.content


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    images: list[Image]


def decode_input(data: bytes) -> str:
    """Standard input's text, less its last line end."""
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise InputError(
            f"standard input has the byte {data[error.start]:#04x}, which is not valid UTF-8; "
            f"{CONVERT}"
        ) from error


def parse_record(place: str, record: dict[str, Any]) -> Prompt:
    """Records are read as training reads them, under the usual names of their fields."""
    fields = Fields(record, FieldNames({}))
    if record.get("prompt") is not None and fields.has("messages"):
        raise InputError(f"{place}: the record has both `prompt` and `messages`; keep one")
    try:
        content, tools = read_question(fields)
    except RecordError as error:  # its way out may be a recipe's key, and here there is no recipe
        raise InputError(f"{place}: {FIELDS_ADVICE.sub('', str(error))}") from error
    if content == []:
        raise InputError(
            f"{place}: found {json.dumps(record, ensure_ascii=False):.80}, but a record needs a "
            "`prompt` that is text, or `messages` that each have a `role` and a text as `content`"
        )
    return Prompt(place, content, tools)


def make_prompt(
    request: Request, place: str, record: dict[str, Any], folder: Path = Path()
) -> Prompt:
    """The images of `--image` are for a record that has none of its own."""
    if "vision_config" not in request.get("config", {}):
        if any(folded(key) in LISTS and not is_blank(value) for key, value in record.items()):
            raise InputError(
                f"{place}: the record has an image, but the model takes none; remove it"
            )
        return parse_record(place, record)
    with errors_at(place, RecordError):
        tagged = RecordImages(record)
        if request["images"] and not tagged.has_any():
            tagged, folder = RecordImages(record | {"images": request["images"]}), Path()
        prompt = parse_record(place, tagged.fields)
        messages, values = tagged.place(prompt.messages())
        if not values:
            return prompt
        return replace(prompt, content=messages, images=[find_source(v, folder) for v in values])


def read_file(request: Request, path: Path) -> Iterator[Prompt]:
    text = read_whole("--prompts", path)
    if ENDINGS.get(ending_of(path)) is Format.JSON:
        for record in read_json(path, iter([text])):
            if isinstance(record, BrokenRecord):
                raise InputError(
                    f'{record.place}: {record.reason}; write lines such as {{"prompt": "Hello"}}'
                )
            yield make_prompt(request, record.place, record.fields, path.parent)
    else:
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield make_prompt(request, f"{path}:{number}", {"prompt": line})


def read_prompts(request: Request) -> list[Prompt]:
    prompts = [
        make_prompt(request, f"--prompt {n}", {"prompt": text})
        for n, text in enumerate(request["prompts"], 1)
    ]
    if (file := request["prompt_file"]) is not None:
        if not (found := list(read_file(request, Path(file)))):
            raise InputError(f"--prompts is {file}, which is empty; write a prompt a line")
        prompts += found
    elif not prompts:
        if sys.stdin.isatty():
            print("Type the prompt, then Ctrl-D.", file=sys.stderr)
        if text := decode_input(sys.stdin.buffer.read()):
            prompts.append(make_prompt(request, "standard input", {"prompt": text}))
    if not prompts:
        raise InputError(
            "there is no prompt; give --prompt TEXT, --prompts FILE or text on standard input"
        )
    return prompts


def load_images(
    processor: ImageProcessor, prompt: Prompt, known: dict[Source, Image]
) -> list[Image]:
    with errors_at(prompt.place, RecordError):
        for source in prompt.images:
            known[source] = known.get(source) or processor.load(source)
    return [known[source] for source in prompt.images]


def count_patches(request: Request) -> int:
    """Room for any prompt's, rounded up by a quarter at most so that programs are used again."""
    processor = ImageProcessor(Path(request["model"]), request["config"])
    prompts = [make_prompt(request, "--image", {"prompt": ""})]
    if request["prompt_file"] is not None:
        prompts += read_file(request, Path(request["prompt_file"]))
    most = max(sum(image.patches for image in load_images(processor, p, {})) for p in prompts)
    step = 1 << max(most.bit_length() - 3, 0)
    return -(-most // step) * step


def load_template(request: Request) -> ChatTemplate:
    file = Path(request["template"]) if request["template"] else None
    try:
        return ChatTemplate.load(Path(request["model"]), file, request["template_arguments"])
    except InputError as error:  # its way out is a recipe's key, and here there is a flag
        raise InputError(str(error).replace("set data.template", "set --template")) from error


def refuse_chat_settings(request: Request) -> None:
    """For a job in which nothing goes through the chat template."""
    flags = {"system": "--system", "template": "--template"}
    for key, flag in (flags | {"template_arguments": "a template's argument"}).items():
        if request.get(key) not in (None, {}):
            raise InputError(f"{flag} is given, but applies only to a chat; add --chat, or drop it")


class Encoder:
    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self.request, self.vocabulary = request, vocabulary
        config = request.get("config", {})
        takes_images = "vision_config" in config
        self.processor = ImageProcessor(Path(request["model"]), config) if takes_images else None
        self._images: dict[Source, Image] = {}

    @cached_property
    def template(self) -> ChatTemplate:
        template = load_template(self.request)
        if self.processor:
            template.take_images(self.processor.written(self.vocabulary.tokenizer))
        return template

    def is_chat(self, prompt: Prompt) -> bool:
        return self.request["chat"] or not isinstance(prompt.content, str)

    def messages(self, prompt: Prompt) -> list[Message]:
        messages, system = prompt.messages(), self.request["system"]
        if messages[-1]["role"] == "assistant":
            raise InputError("the last message is the assistant's; remove it to have it generated")
        if system is None:
            return messages
        if messages[0]["role"] == "system":
            raise InputError("it has a system message, and --system gives another; drop one")
        return [turn("system", system), *messages]

    def encode(self, prompt: Prompt) -> Encoded:
        ids = self._encode_text(prompt)
        if not self.processor:
            return Encoded(ids, [])
        images = load_images(self.processor, prompt, self._images)
        with errors_at(prompt.place, RecordError):
            check_budget(images, self.request["patches"], "--patches")
            counts = self.processor.repeats(np.array(ids, np.int32), images)
        return Encoded(np.repeat(ids, counts).tolist(), images)

    def _encode_text(self, prompt: Prompt) -> list[int]:
        template = self.template if self.is_chat(prompt) else None
        with errors_at(prompt.place):
            text = str(prompt.content)
            if template:
                messages = self.messages(prompt)
                text = template.render(messages, prompt.tools, add_generation_prompt=True)
            check_unicode(text)
        return self.vocabulary.encode(text, wrap=not template) or [self.vocabulary.prefix]
