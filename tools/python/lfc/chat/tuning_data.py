"""Writes MindSpeed's instruction and pair files from records of chat data."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from lfc import InputError
from lfc.chat.conversations import read_chat, read_pair
from lfc.chat.image_parts import TAG, RecordImages
from lfc.chat.samples import Sample, SampleEncoder
from lfc.chat.templates import ChatTemplate, TemplateRefusal, find_sources
from lfc.data.fields import Fields
from lfc.data.formats import find_format, read_records
from lfc.data.images import ImageProcessor, check_budget, find_source
from lfc.data.progress import Progress
from lfc.data.records import BrokenRecord, Format, Record, RecordError
from lfc.data.report import Event, Report, counted
from lfc.data.request import Request
from lfc.data.text import read_blocks
from lfc.data.token_files import IMAGES, Integers, TokenWriter, prefixes_by_key, publish
from lfc.data.workers import BATCH_CHARACTERS, batched, map_in_order

RECORDS_WITH_IMAGES = 8  # to a batch, as each may take megabytes


@dataclass
class Batch:
    report: Report = field(default_factory=Report)
    columns: list[list[Integers]] = field(default_factory=list)  # for each file, of each sample
    image_files: list[bytes] = field(default_factory=list)  # each as `stamp` has it


def stamp(file: Path, content: bytes | None) -> bytes:
    """By this the `lfc` program tells that an image has changed since, or has turned up."""
    digest = "none" if content is None else xxhash.xxh3_64_hexdigest(content)
    return b"%s %s\0" % (digest.encode(), os.fsencode(file.absolute()))


def characters(value: object) -> int:
    """Roughly the work that a record makes."""
    if isinstance(value, Record):
        value = value.fields
    if isinstance(value, dict | list):
        return sum(map(characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def is_same_pair(sides: list[Sample]) -> bool:
    return len(sides) == 2 and np.array_equal(sides[0].ids, sides[1].ids)


def fit(sides: list[Sample], request: Request, place: str, report: Report) -> list[Sample]:
    """A sample, or the two of a pair, within the length. Empty if it is dropped."""
    length = max(len(side.ids) for side in sides)
    limit = request.max_tokens or length
    if not all(side.counted() for side in sides):
        event = Event.NOTHING_COUNTS
    elif is_same_pair(sides):
        event = Event.SAME
    elif length <= limit:
        event = None
    elif request.too_long != "cut":
        event = Event.TOO_LONG
    elif not all(side.cut(limit).counted() for side in sides):
        event = Event.CUT_TO_NOTHING
    elif is_same_pair([side.cut(limit) for side in sides]):
        event = Event.CUT_TO_SAME
    else:
        event = Event.CUT
    if event not in (Event.NOTHING_COUNTS, Event.SAME):
        report.note_length(length, place)
    if event:
        report.note(event, place)
    return [side.cut(limit) for side in sides] if event in (None, Event.CUT) else []


def encode_record(
    record: Record, request: Request, encoder: SampleEncoder, batch: Batch
) -> list[list[Sample]]:
    """The record's samples or its pair, each as its sides."""
    report = batch.report
    tagged = RecordImages(record.fields) if encoder.images else None
    fields = Fields(tagged.fields if tagged else record.fields, request.fields)
    sides = [read_chat(fields)] if request.task == "sft" else read_pair(fields, request.task)
    if any(side.is_marked_off() for side in sides):
        report.note(Event.MARKED_OFF, record.place)
        return []
    images = []
    if tagged and encoder.images:
        messages, values = tagged.place(sides[0].messages)
        if values and request.task != "sft":
            raise RecordError(
                f"the record has images, which only task=sft takes, but task is {request.task}"
            )
        sides[0] = replace(sides[0], messages=messages)
        sources = [find_source(value, record.folder) for value in values]
        images = [
            encoder.images.load(source, lambda *read: batch.image_files.append(stamp(*read)))
            for source in sources
        ]
        check_budget(images, request.patch_budget, "data.patch_budget")
    findings = [Report() for _ in sides]  # kept apart until the record has proved sound
    if request.task == "sft":
        entries = []
        for part in encoder.split(sides[0], record.place, findings[0]):
            sample = encoder.encode(part, record.place, findings[0])
            if encoder.images:
                shown = sum(len(TAG.findall(message["content"])) for message in part.messages)
                sample = sample.with_images(encoder.images, images[:shown])
            entries.append([sample])
    else:
        pair = zip(sides, findings, strict=True)
        entries = [[encoder.encode(side, record.place, found) for side, found in pair]]
    for event in (Event.MESSAGE_REMOVED, Event.TOOLS_REMOVED):
        for later in findings[1:]:
            later.events.pop(event, None)  # a pair has one prompt
    for found in findings:
        report.add(found)
    report.note_fields(fields)
    return [fit(samples, request, record.place, report) for samples in entries]


def encode_records(
    request: Request, encoder: SampleEncoder, records: list[Record | BrokenRecord]
) -> Batch:
    batch = Batch()
    report, samples = batch.report, []
    for record in records:
        report.totals["records"] += 1
        if isinstance(record, BrokenRecord):
            request.skip_or_refuse(record.place, record.reason, report)
            continue
        try:
            entries = encode_record(record, request, encoder, batch)
        except (RecordError, TemplateRefusal) as error:
            reason = str(error)
            if isinstance(error, TemplateRefusal):
                reason = f"{reason.rstrip('.!')}; change the record or data.template"
            request.skip_or_refuse(record.place, reason, report)
            continue
        for sides in filter(None, entries):
            report.totals["samples"] += 1
            report.totals["tokens"] += sum(len(side.ids) for side in sides)
            report.totals["counted"] += sum(side.counted() for side in sides)
            arrays: list[Integers] = [array for side in sides for array in (side.ids, side.labels)]
            if len(sides) == 1:
                images = [image for image, _ in sides[0].images]
                stored = b"".join(image.stored for image in images)
                arrays += [np.ones_like(arrays[0]), np.frombuffer(stored, np.uint8)]
                patches = sum(image.patches for image in images)
                report.totals.update(images=len(images), patches=patches)
                report.most_patches = max(report.most_patches, patches)
            samples.append(arrays)
    batch.columns = [list(column) for column in zip(*samples, strict=True)]
    return batch


def format_of_records(file: Path, request: Request) -> Format:
    form = find_format(file, request.fields, takes_text=False)
    if form is Format.TEXT and any(map(str.strip, read_blocks(file))):
        raise InputError(
            f"{file} is plain text, but task {request.task} needs records in JSON, CSV, Parquet or "
            "Arrow; set task=pretrain, or leave it out with a glob such as 'folder/*.jsonl'"
        )
    return Format.JSON if form is Format.TEXT else form


def all_records(
    request: Request, forms: list[Format], count_bytes: Callable[[float], None]
) -> Iterator[Record | BrokenRecord]:
    for file, form in zip(request.files, forms, strict=True):
        for record in read_records(file, form, request.fields, count_bytes):
            yield replace(record, folder=file.parent) if isinstance(record, Record) else record


def too_long_error(request: Request, report: Report, noun: str) -> InputError:
    (length, place), total = report.longest, counted(report.totals["records"], noun)
    needed = length + (request.seq_length or 0) - (request.max_tokens or 0)
    return InputError(
        f"seq_length is {request.seq_length}, which is too short for "
        f"{report.events[Event.TOO_LONG]:,} of {total}, the first at "
        f"{report.first[Event.TOO_LONG]}. The longest, at {place}, has {length:,} tokens. Set "
        f"seq_length={needed} or more, data.too_long=cut or data.too_long=drop"
    )


def write_samples(request: Request, progress: Progress) -> list[str]:
    """Returns the report's lines."""
    forms = [format_of_records(file, request) for file in request.files]
    template = None  # a base model has none, and needs none unless one is asked for
    if request.template or request.template_arguments or find_sources(request.model)[1]:
        template = ChatTemplate.load(request.model, request.template, request.template_arguments)
    processor = ImageProcessor(request.model, request.config) if request.config else None
    encoder = SampleEncoder(request.model, template, processor, request.task != "reward")
    work = (lambda _: BATCH_CHARACTERS // RECORDS_WITH_IMAGES) if processor else characters
    noun = "sample" if request.task == "sft" else "pair"
    report = Report()

    def is_refused() -> bool:
        return request.too_long == "error" and report.events[Event.TOO_LONG] > 0

    with ExitStack() as stack:
        writers = [
            stack.enter_context(TokenWriter(prefix, "u1" if key == IMAGES else "<i4"))
            for key, prefix in prefixes_by_key(request.prefix, request.task).items()
        ]
        image_files: dict[bytes, None] = {}
        batches = batched(all_records(request, forms, progress.add_bytes), work)
        for batch in map_in_order(partial(encode_records, request, encoder), batches):
            report.add(batch.report)
            image_files |= dict.fromkeys(batch.image_files)
            progress.add_tokens(batch.report.totals["tokens"])
            # Reading goes on after a sample that is too long, to tell the length that would do.
            if batch.columns and not is_refused():
                for writer, column in zip(writers, batch.columns, strict=True):
                    writer.add_documents(column)
        if is_refused():
            raise too_long_error(request, report, noun)
        findings = report.findings(noun, request.max_tokens)
        if not report.totals["samples"]:
            if request.max_tokens and report.longest[0] > request.max_tokens:
                findings.append(f"seq_length is {request.seq_length}; raise it")
            raise request.nothing_left("counted token", findings)
        publish(writers)
    if image_files:
        Path(f"{request.prefix}.images.txt").write_bytes(b"".join(image_files))

    totals = report.totals
    summary = (
        f"{counted(totals['samples'], noun)}, {totals['tokens']:,} tokens, {totals['counted']:,} "
        f"counted ({totals['counted'] / totals['tokens']:.0%}); the longest had "
        f"{report.longest[0]:,} tokens"
    )
    if totals["images"]:
        summary += (
            f"\n{counted(totals['images'], 'image')}, {totals['patches']:,} patches; the most in a "
            f"sample were {report.most_patches:,}"
        )
    warning = encoder.stop_warning() if request.task != "reward" else None
    return [summary, *findings, *report.field_findings(request.fields), *filter(None, [warning])]
