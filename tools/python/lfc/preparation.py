"""The `prepare` command: raw files to token files, and a report that marks them as whole."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from lfc import InputError, errors_at
from lfc.chat.conversations import read_text
from lfc.chat.prompt_data import write_prompts
from lfc.chat.tuning_data import write_samples
from lfc.data.fields import Fields
from lfc.data.formats import find_format, read_records
from lfc.data.progress import Progress
from lfc.data.records import BrokenRecord, Format, RecordError, check_unicode
from lfc.data.report import Event, Report, counted
from lfc.data.request import Request
from lfc.data.text import read_blocks
from lfc.data.token_files import TokenWriter, draft_of, folder_for, publish
from lfc.data.tokenization import encode_documents
from lfc.data.vocabulary import Vocabulary


def read_documents(request: Request, report: Report, progress: Progress) -> Iterator[Iterable[str]]:
    """Each document's text, in blocks."""
    for file in request.files:
        form = find_format(file, request.fields, takes_text=True)
        if form is Format.TEXT:
            yield read_blocks(file, progress.add_bytes)
            continue
        for record in read_records(file, form, request.fields, progress.add_bytes):
            if isinstance(record, BrokenRecord):
                request.skip_or_refuse(record.place, record.reason, report)
                continue
            fields = Fields(record.fields, request.fields)
            try:
                text = read_text(fields)
                check_unicode(text)
            except RecordError as error:
                request.skip_or_refuse(record.place, str(error), report)
                continue
            report.note_fields(fields)
            if text.strip():
                yield [text]
            else:
                report.note(Event.EMPTY_TEXT, record.place)


def write_documents(request: Request, progress: Progress) -> list[str]:
    """Megatron's files, from plain text and records with text. Returns the report's lines."""
    if request.template or request.template_arguments:
        key = "data.template" if request.template else "data.template_arguments"
        raise InputError(f"{key} is set, but task pretrain uses no chat template; set task=sft")
    vocabulary = Vocabulary(request.model)
    report = Report()
    documents = read_documents(request, report, progress)
    dtype = "<u2" if max(vocabulary.tokenizer.get_vocab().values()) < 2**16 else "<i4"
    with TokenWriter(request.prefix, dtype) as writer:
        for ids, ends_document in encode_documents(vocabulary, documents):
            writer.add_tokens(ids)
            progress.add_tokens(len(ids))
            if ends_document:
                writer.end_document()
        findings = report.findings("document", None)
        if not writer.tokens:
            raise request.nothing_left("text", findings)
        publish([writer])
    summary = f"{counted(writer.documents, 'document')}, {counted(writer.tokens, 'token')}"
    return [summary, *findings, *report.field_findings(request.fields)]


def prepare(request: Request) -> None:
    for file in request.files:
        if not os.access(file, os.R_OK):
            raise InputError(f"{request.key}: cannot read {file}; check its path and permissions")
    progress = Progress(sum(file.stat().st_size for file in request.files))
    write = {"pretrain": write_documents, "grpo": write_prompts}.get(request.task, write_samples)
    try:
        with errors_at(request.key), folder_for(request.prefix):
            lines = write(request, progress)
    finally:
        progress.clear()

    report = Path(f"{request.prefix}.report.txt")
    draft = draft_of(report)
    try:
        draft.write_text("".join(f"{line}\n" for line in lines), "utf-8", "backslashreplace")
        draft.replace(report)
    finally:
        draft.unlink(missing_ok=True)
