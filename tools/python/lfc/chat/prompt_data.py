"""Writes the files of prompts for a model to complete: their tokens, the tokens that end a
completion, and the records that reward functions read."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial

import numpy as np

from lfc.chat import Message, Tools
from lfc.chat.conversations import read_question
from lfc.chat.image_parts import LISTS
from lfc.chat.messages import turn
from lfc.chat.stopping import end_of_turn
from lfc.chat.templates import ChatTemplate, TemplateRefusal, find_sources
from lfc.chat.tuning_data import Batch, all_records, characters, format_of_records
from lfc.data.fields import Fields, folded, is_blank
from lfc.data.progress import Progress
from lfc.data.records import BrokenRecord, Cell, Record, RecordError, check_unicode
from lfc.data.report import Event, Report, counted
from lfc.data.request import Request
from lfc.data.token_files import RECORDS, Integers, TokenWriter, prefixes_by_key, publish
from lfc.data.vocabulary import Vocabulary
from lfc.data.workers import batched, map_in_order

NO_STOP = -1  # for a model that names none, since a file cannot be empty


Kind = Callable[[str], object]


def as_flag(text: str) -> bool:
    return bool(["false", "true"].index(text.strip().lower()))


def reads(kind: Kind, text: str) -> bool:
    try:
        kind(text)
    except ValueError:
        return False
    return "_" not in text  # which only Python takes in a number


class Columns:
    """A reward function gets every column for every prompt, with None where a record lacks one.
    As in `datasets`, a table's column holds numbers or flags if all its filled cells do."""

    def __init__(self) -> None:
        self.kinds: dict[str, list[Kind]] = {}

    def note(self, record: Record) -> None:
        for key, value in record.fields.items():
            kinds = self.kinds.setdefault(key, [int, float, as_flag])
            if isinstance(value, Cell) and value:
                kinds[:] = [kind for kind in kinds if reads(kind, value)]

    def value_of(self, record: Record, key: str) -> object:
        value = record.fields.get(key)
        if isinstance(value, Cell):
            return [*self.kinds[key], str][0](value) if value else None
        return value


class PromptEncoder:
    """As in TRL, messages go through the chat template and text does not."""

    def __init__(self, request: Request, columns: Columns) -> None:
        self.request, self.columns = request, columns
        self.vocabulary = Vocabulary(request.model)
        self.has_template = bool(find_sources(request.model)[1])

    @cached_property
    def template(self) -> ChatTemplate:
        request = self.request
        return ChatTemplate.load(request.model, request.template, request.template_arguments)

    @cached_property
    def chat_stops(self) -> list[int]:
        closers = end_of_turn(self.template, self.vocabulary)
        return sorted(
            {*self.vocabulary.stop_ids, *map(self.vocabulary.special.__getitem__, closers)}
        )

    def read(self, record: Record, report: Report) -> tuple[str | list[Message], Tools]:
        if any(folded(key) in LISTS and not is_blank(own) for key, own in record.fields.items()):
            raise RecordError("the record has images, which only task=sft takes")
        fields = Fields(record.fields, self.request.fields)
        content, tools = read_question(fields)
        report.used_mappings |= fields.mapped_and_taken()
        if isinstance(content, str):
            if self.request.template or self.request.template_arguments:
                content = [turn("user", content)] if content else []
            elif self.has_template:
                report.note(Event.NO_TEMPLATE, record.place)
        elif content and content[-1]["role"] == "assistant":
            if not fields.filled("messages"):
                raise RecordError("the prompt ends with a message of the assistant; remove it")
            report.note(Event.REPLY_LEFT_OUT, record.place)
            content = content[:-1]
        if not content:
            raise fields.lacks(
                "prompt", "the model needs a prompt to complete, as text or messages"
            )
        return content, tools

    def encode(self, record: Record, report: Report) -> list[Integers]:
        content, tools = self.read(record, report)
        if isinstance(content, str):
            text, stops = content, self.vocabulary.stop_ids
        else:
            text = self.template.render(content, tools, add_generation_prompt=True)
            stops = self.chat_stops
        check_unicode(text)
        ids = self.vocabulary.encode(text, wrap=isinstance(content, str)) or [
            self.vocabulary.prefix
        ]
        row = {key: self.columns.value_of(record, key) for key in self.columns.kinds}
        stored = json.dumps(row | {"prompt": content}, default=str).encode()
        tokens = [np.array(each, np.int32) for each in (ids, stops or [NO_STOP])]
        return [*tokens, np.frombuffer(stored, np.uint8)]


def encode_records(encoder: PromptEncoder, records: list[Record | BrokenRecord]) -> Batch:
    batch, prompts = Batch(), []
    report, request = batch.report, encoder.request
    for record in records:
        if isinstance(record, BrokenRecord):
            request.skip_or_refuse(record.place, record.reason, report)
            continue
        try:
            prompts.append(encoder.encode(record, report))
        except (RecordError, TemplateRefusal) as error:
            request.skip_or_refuse(record.place, str(error), report)
            continue
        report.totals.update(samples=1, tokens=len(prompts[-1][0]))
        report.note_length(len(prompts[-1][0]), record.place)
    batch.columns = [list(column) for column in zip(*prompts, strict=True)]
    return batch


def write_prompts(request: Request, progress: Progress) -> list[str]:
    """Returns the report's lines."""
    forms = [format_of_records(file, request) for file in request.files]
    columns = Columns()
    for record in all_records(request, forms, lambda _: None):
        if isinstance(record, Record):
            columns.note(record)
    encoder, report = PromptEncoder(request, columns), Report()
    with ExitStack() as stack:
        writers = [
            stack.enter_context(TokenWriter(prefix, "u1" if key == RECORDS else "<i4"))
            for key, prefix in prefixes_by_key(request.prefix, request.task).items()
        ]
        batches = batched(all_records(request, forms, progress.add_bytes), characters)
        for batch in map_in_order(partial(encode_records, encoder), batches):
            report.add(batch.report)
            progress.add_tokens(batch.report.totals["tokens"])
            for writer, column in zip(writers, batch.columns, strict=False):
                writer.add_documents(column)
        findings = report.findings("prompt", None)
        if not report.totals["samples"]:
            raise request.nothing_left("prompt", findings)
        publish(writers)
    summary = (
        f"{counted(report.totals['samples'], 'prompt')}, {report.totals['tokens']:,} tokens; the "
        f"longest had {report.longest[0]:,}"
    )
    return [summary, *findings, *report.field_findings(request.fields)]
