"""Writes Megatron's token files from plain text files and from records with a text field."""

from collections.abc import Iterable, Iterator

from lfc import InputError
from lfc.conversations import read_text
from lfc.fields import Fields
from lfc.formats import Format, find_format
from lfc.progress import Progress
from lfc.records import read_rows
from lfc.report import Event, Report, counted
from lfc.request import Request
from lfc.rows import BrokenRow, RowError, check_unicode
from lfc.text import read_blocks
from lfc.token_files import TokenWriter, publish, token_type
from lfc.tokenization import encode_documents, load_tokenizer


def read_documents(request: Request, report: Report, progress: Progress) -> Iterator[Iterable[str]]:
    """Each document's text, in blocks."""
    for file in request.files:
        form = find_format(file, request.fields, takes_text=True)
        if form is Format.TEXT:
            yield read_blocks(file, progress.add_bytes)
            continue
        for row in read_rows(file, form, request.fields, progress.add_bytes):
            if isinstance(row, BrokenRow):
                request.skip_or_refuse(row, report)
                continue
            fields = Fields(row.fields, request.fields)
            try:
                text = read_text(fields)
                check_unicode(text)
            except RowError as error:
                request.skip_or_refuse(BrokenRow(row.place, str(error)), report)
                continue
            report.note_fields(fields)
            if text.strip():
                yield [text]
            else:
                report.note(Event.EMPTY_TEXT, row.place)


def write_documents(request: Request, progress: Progress) -> list[str]:
    """Returns the report's lines."""
    if request.template or request.template_arguments:
        key = "data.template" if request.template else "data.template_arguments"
        raise InputError(f"{key} is set, but task pretrain uses no chat template; set task=sft")
    tokenizer = load_tokenizer(request.model)
    report = Report()
    documents = read_documents(request, report, progress)
    with TokenWriter(request.prefix, token_type(tokenizer.get_vocab().values())) as writer:
        for ids, ends_document in encode_documents(tokenizer, request.model, documents):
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
