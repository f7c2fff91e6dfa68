"""JSON, CSV, Parquet and Arrow files as people save them, whole and broken."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random

import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from lfc import InputError
from lfc.data import arrow_records, text
from lfc.data.cells import parse_cell
from lfc.data.records import RecordError
from prepared import chat, jsonl
from token_files import read_documents

RECORDS = [
    {"prompt": 'Say "é", twice; then stop', "response": "é\n\né 🙂"},
    {"prompt": "]}\\", "response": "null,\ttrue\u2028"},
    {"prompt": "1 + 1", "response": "2"},
]
SAMPLES = [f"<user>{r['prompt']}<end>\n<assistant>«{r['response']}<end>»\n" for r in RECORDS]


def table(records=RECORDS, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([records[0], *(record.values() for record in records)])
    return file.getvalue()


def parquet(records, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file, **options)
    return file.getvalue()


def arrow(records, new=pyarrow.ipc.new_stream):
    file, content = io.BytesIO(), pyarrow.Table.from_pylist(records)
    with new(file, content.schema) as writer:
        writer.write_table(content, max_chunksize=2)
    return file.getvalue()


def zstd(content):
    return pyarrow.compress(content.encode(), "zstd", asbytes=True)


SAVED = {
    "lines.jsonl": jsonl(RECORDS),
    "lines.json": jsonl(RECORDS).rstrip(),
    "mark.NDJSON": "\ufeff" + jsonl(RECORDS),
    "joined.jsonl": "".join("\ufeff" + jsonl([record]) for record in RECORDS),
    "windows.jsonl": jsonl(RECORDS).replace("\n", "\r\n").encode("utf-16"),
    "blank_lines.jsonl": "\n \n" + jsonl(RECORDS).replace("\n", "\n\n"),
    "array.jsonl": json.dumps(RECORDS),
    "laid_out.json": json.dumps(RECORDS, indent=2),
    "last_comma.json": json.dumps(RECORDS, indent="\t").replace("}\n]", "},\n]"),
    "laid_out.jsonl": "".join(json.dumps(record, indent=1) for record in RECORDS),
    "nulls.jsonl": jsonl([record | {"input": None, "system": float("nan")} for record in RECORDS]),
    "case.jsonl": jsonl([{f"{k.title()} ": v for k, v in record.items()} for record in RECORDS]),
    "commas.csv": table(),
    "excel.csv": ("sep=;\n" + table(delimiter=";") + ";\n").encode("utf-8-sig"),
    "semicolons.csv": "\n" + table(delimiter=";", quoting=csv.QUOTE_ALL, lineterminator="\n\n"),
    "empty_columns.csv": table([record | {"input": "", "": ""} for record in RECORDS]),
    "unicode.tsv": table(delimiter="\t").encode("utf-16"),
    "groups.parquet": parquet([record | {"input": None} for record in RECORDS], row_group_size=2),
    "utf32.json": json.dumps(RECORDS).encode("utf-32"),
    "title.csv": "Export of the text; March\n\n" + table(),
    "name_as_title.csv": "Conversations\n" + table(),
    "padded_title.csv": "Export;\nMade on;Monday\n;\n" + table(delimiter=";"),
    "comma_in_name.csv": table([record | {"a, b": ""} for record in RECORDS], delimiter=";"),
    "joined.csv": "".join("\ufeff" + table([record]) for record in RECORDS),
    "stream.arrow": arrow(RECORDS),
    "file.feather": arrow(RECORDS, pyarrow.ipc.new_file),
    "members.jsonl.gz": b"".join(gzip.compress(jsonl([record]).encode()) for record in RECORDS),
    "frames.jsonl.zst": b"".join(zstd(jsonl([record])) for record in RECORDS),
    "table.csv.bz2": bz2.compress(table().encode("utf-16")),
    "array.json.xz": lzma.compress(json.dumps(RECORDS).encode()),
    "columns.parquet.gz": gzip.compress(parquet(RECORDS)),
    "unpacked.jsonl.gz": jsonl(RECORDS),
    "records.jsonl.00001-of-00002": jsonl(RECORDS),
    "part-00000": gzip.compress(jsonl(RECORDS).encode()),
    "part-00001": parquet(RECORDS),
    "part-00002": table(),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
}


@pytest.fixture(params=[1, 1 << 16], ids=["bytewise", "whole"])
def any_block_size(request, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", request.param)
    monkeypatch.setattr(arrow_records, "RECORDS_AT_ONCE", request.param)


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_samples(workshop, name):
    assert workshop.prepare(SAVED[name], name).samples() == SAMPLES
    assert len(workshop.report().splitlines()) == 1


def test_parquet_adds_no_keys_to_messages_or_calls(workshop):
    def record(**arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return {
            "messages": [
                {"role": "user", "content": "q"},
                {"role": "assistant", "tool_calls": [call]},
            ]
        }

    records = [record(city="Oslo"), record(count=2)]
    assert (
        workshop.prepare(parquet(records), "a.parquet").samples()
        == workshop.prepare(records).samples()
    )


def test_a_cell_may_hold_messages_as_json_and_be_long(workshop):
    messages = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a" * 200_000}]
    workshop.prepare(table([{"messages": json.dumps(messages)}]), "a.csv", max_tokens=10**6)
    assert workshop.samples() == [f"<user>q<end>\n<assistant>«{'a' * 200_000}<end>»\n"]


@pytest.mark.parametrize("printed", [list, np.array])
def test_a_cell_may_hold_a_list_as_pandas_prints_it(workshop, printed):
    turns = ['it\'s "é"\n', "array(1) {} nan"]
    pairs = np.empty(2, object)
    pairs[:] = [np.array(turns, object)] * 2
    history = str(pairs if printed is np.array else [turns] * 2)
    for saved, meant in [
        ({"messages": str(printed(chat(*turns)))}, {"messages": chat(*turns)}),
        (RECORDS[2] | {"history": history}, RECORDS[2] | {"history": [turns] * 2}),
    ]:
        expected = workshop.prepare([meant]).samples()
        assert workshop.prepare(table([saved]), "a.csv").samples() == expected


def test_printed_lists_are_parsed_and_never_run():
    assert parse_cell("['a.png' 'b.png']") == ["a.png", "b.png"]
    assert parse_cell("[ 1 -2 nan]") == [1, -2, None]
    assert parse_cell("[print('run')]") is None
    with pytest.raises(RecordError, match="middle"):
        parse_cell("['a' ... 'z']")
    generator = random.Random(0)
    words = [*"[]{}(),:'\"\\\n-1\0", "array", "'a'", "None", "dtype=", " ", "é"]
    for _ in range(5000):
        cell = f"[{''.join(generator.choices(words, k=generator.randrange(8)))}]"
        assert isinstance(parse_cell(cell), list | None)


TEXTS = jsonl([{"text": "a"}, {"text": "b"}])


@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("c4.00000-of-01024", TEXTS, ["a", "b"]),
        ("lines.txt", TEXTS, ["a", "b"]),
        ("part-0", "id,text\n1,a\n2,b\n", ["a", "b"]),
        ("kinds.csv", "Kinds\ntext,kind\na,text\nb,prompt\n", ["a", "b"]),
        ("about_json.txt", TEXTS[:14] + "is a record.", None),
        ("notebook.ipynb", '{"cells": []}', None),
        ("poem.txt", "text, and more\nverse, and more\n", None),
    ],
)
def test_records_are_told_from_prose(workshop, name, content, documents):
    workshop.prepare(content, name, task="pretrain")
    found = [workshop.decode(ids).removesuffix("<end>") for ids in read_documents(workshop.prefix)]
    assert found == (documents or [content])


def test_a_record_that_holds_a_fields_name_is_no_header(workshop):
    with pytest.raises(InputError, match="the fields 'body', 'kind'"):
        workshop.prepare("body,kind\na,text\nb,code\n", "a.csv", task="pretrain")


def between(line):
    """The line after the first record."""
    return jsonl(RECORDS[:1]) + line + "\n" + jsonl(RECORDS[1:])


BAD = {"prompt": "q", "response": "BAD"}
BROKEN = {
    "cut.jsonl": (between('{"prompt": "q", "resp'), ":2: not valid JSON"),
    "open.jsonl": (between('{"prompt": ['), ":2: not valid JSON on line 3"),
    "words.jsonl": (between("Traceback"), ":2: not valid JSON"),
    "list.jsonl": (between('["q", "a"]'), ":2: a record must be a JSON object"),
    "deep.jsonl": (between("[" * 100_000), ":2: not valid JSON"),
    "null.jsonl": (between('{"prompt": "q", "response": null}'), ":2: .*'response' .null."),
    "half.jsonl": (between(r'{"prompt": "q", "response": "\ud83d"}'), ":2: .*surrogate"),
    "laid_out.json": (
        json.dumps([RECORDS[0], BAD, *RECORDS[1:]], indent=2).replace('"BAD"', "BAD"),
        ":6: not valid JSON on line 8",
    ),
    "one_line.json": (json.dumps([RECORDS[0], 7, *RECORDS[1:]]), ":1, record 2: a record must be"),
    "no_end.json": (json.dumps(RECORDS, indent=1)[:-1], ":14: the array has no closing"),
    "cut.json": (json.dumps([*RECORDS, BAD], indent=1)[:-9], ":14: not valid JSON on line 16"),
    "wide.csv": (table([*RECORDS, BAD]).replace("BAD", "B,AD"), ":7: the record has 3 cells"),
    "narrow.csv": (table([*RECORDS, BAD]).replace(",BAD", ""), ":7: the record has 1 cell"),
    "quote.csv": (table([BAD, *RECORDS]).replace("BAD", '"B"AD"'), ":2: not valid CSV"),
    "null.parquet": (parquet([*RECORDS, BAD | {"response": None}]), ", record 4: the record has"),
}


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_record_is_named_and_skipped_only_on_request(workshop, name):
    content, message = BROKEN[name]
    with pytest.raises(InputError, match=f"^data.validation: .*{name}{message}.*bad_rows=skip"):
        workshop.prepare(content, name, key="data.validation")
    assert not list(workshop.prefix.parent.iterdir())

    assert workshop.prepare(content, name, bad_rows="skip").samples() == SAMPLES
    assert f"skipped: 1 broken record\n  {name}{message.split(': ')[0]}: " in workshop.report()


UNREADABLE = {
    "one_line.json": (
        json.dumps([BAD, *RECORDS]).replace('"BAD"', "BAD"),
        ":1, record 1: not valid",
    ),
    "open.csv": ('prompt,response\nq,a\nq,"a\nq,a\nq,a\n', ":3: not valid CSV.*line 5"),
    "twice.csv": ("prompt,prompt\nq,a\n", ":1: two columns are named 'prompt'"),
    "title.csv": ("Export\nq,a\n1,2\n", ".*a header below a title must have names"),
    "cut.jsonl.gz": (gzip.compress(jsonl(RECORDS).encode())[:-9], " cannot be decompressed"),
    "cut.jsonl.zst": (zstd(jsonl(RECORDS))[:-3], " cannot be decompressed"),
    "cut.arrow": (arrow(RECORDS)[:-30], " cannot be read as an Arrow stream after record 2"),
    "latin.jsonl": (
        jsonl([RECORDS[2], BAD | {"input": "é"}]).encode("cp1252"),
        ":2: the byte 0xe9",
    ),
    "cut.parquet": (parquet(RECORDS)[:-9], " cannot be read as Parquet"),
    "empty.jsonl": ("\n", ": the data is empty"),
    "empty.csv": ("", ": the data is empty"),
    "notes.txt": ("Hello", " is plain text, but"),
    "sheet.xlsx": ("PK", ": lfc reads no .xlsx files"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_file_that_cannot_be_read_is_refused_even_when_skipping(workshop, name):
    content, message = UNREADABLE[name]
    with pytest.raises(InputError, match=f"(?s){name}{message}"):
        workshop.prepare(content, name, bad_rows="skip")
    assert not list(workshop.prefix.parent.iterdir())
