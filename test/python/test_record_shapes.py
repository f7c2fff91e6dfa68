"""Records as other trainers write them mean what they mean there, and their flags are heeded."""

import csv
import io
import json
import random
from contextlib import suppress

import pytest

from lfc import InputError
from lfc.chat.conversations import read_chat, read_pair, read_question
from lfc.chat.messages import counts
from lfc.chat.record_shapes import read_sources
from lfc.data.fields import FieldNames, Fields
from lfc.data.records import Cell, RecordError
from prepared import chat

START = "<user>q<end>\n<assistant>a<end>\n<user>r<end>\n<assistant>"
HH = "\n\nHuman: q\n\nAssistant: a\n\nHuman: r\n\nAssistant:"


def flagged(**flag):
    messages = chat("q", "a", "r", "b")
    messages[1] |= flag
    return {"messages": messages}


def part(text, kind="text", **keys):
    return {"type": kind, "value": text} | keys


CHATS = [
    flagged(loss=False),
    flagged(train=False),
    flagged(training="false"),
    flagged(loss_weight=0.0),
    flagged(loss_scale=0, loss=None),
    flagged(content=[part("a", train=False)]),
    {"src": ["q", "r"], "tgt": ["a", "b"], "label": [0, 1]},
    {"conversation": [{"human": "q", "assistant": "a", "loss": 0}, {"human": "r", "gpt": "b"}]},
    {"prompt": chat("q", "a", "r"), "completion": chat("q", "a", "r", "b")},
]
PAIRS = [
    {"messages": chat("q", "a", "r", "yes"), "rejected_response": "no"},
    {"messages": chat("q", "a", "r", "yes"), "rejected_response": chat("r", "no")[1:]},
    {"messages": chat("q", "a", "r", "yes"), "rejected_messages": chat("q", "a", "r", "no")},
    {"query": "r", "history": [["q", "a"]], "response": "yes", "rejected_response": "no"},
    {"chosen_messages": chat("q", "a", "r", "yes"), "rejected_messages": chat("q", "a", "r", "no")},
    {"question": chat("q", "a", "r"), "chosen_response": "yes", "rejected_response": "no"},
    {"src": ["q", "r"], "tgt": ["a"], "response": [["no"], ["yes"]], "sort": [0, 1]},
    {"src": ["q", "r"], "tgt": ["a"], "response": ["yes", "no"], "sort": [2, 1]},
    {"chosen": HH + " yes", "rejected": HH + " no"},
    {"prompt": HH, "chosen": " yes", "rejected": " no"},
]


def test_a_reply_that_is_marked_off_does_not_count_in_any_shape(workshop):
    assert workshop.prepare(CHATS).samples() == [START + "«b<end>»\n"] * len(CHATS)
    assert len(workshop.report().splitlines()) == 1


def test_a_table_holds_lists_only_where_its_questions_are_lists():
    listed = {"src": "['q', 'r']", "tgt": '["a", "b"]', "label": "[0, 1]"}
    plain = {"src": "q", "tgt": "[1]", "label": ""}
    names = FieldNames({})
    found = [
        read_sources(Fields({key: Cell(text) for key, text in record.items()}, names), 0)
        for record in (listed, plain)
    ]
    assert [(m["content"], counts(m)) for m in found[0][1::2]] == [("a", False), ("b", True)]
    assert found[1][1]["content"] == "[1]"


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_a_tables_cells_may_list_messages(workshop, write):
    def table(*records):
        text = io.StringIO()
        csv.writer(text).writerows(records)
        return text.getvalue()

    asked, yes = chat("q", "a", "r"), chat("r", "yes")[1:]
    records = table(["prompt", "completion"], [write(asked), write(yes)], ["q", write(yes)])
    listed, plain = workshop.prepare(records, "records.csv").samples()
    assert listed.endswith("<user>r<end>\n<assistant>«yes<end>»\n")
    assert write(yes) in plain
    records = table(["prompt", "chosen", "rejected"], [write(asked), write(yes), "no"])
    pairs = workshop.prepare(records, "records.csv", task="dpo").pairs()
    assert pairs == [(START + "«yes<end>»\n", START + "«no<end>»\n")]


def test_each_shape_gives_the_same_pair(workshop):
    expected = START + "«yes<end>»\n", START + "«no<end>»\n"
    assert workshop.prepare(PAIRS, task="dpo").pairs() == [expected] * len(PAIRS)
    assert len(workshop.report().splitlines()) == 1


def test_a_system_message_has_other_names(workshop):
    records = [
        {"messages": [{"role": "developer", "content": "s"}, *chat([part("q")], [part("a")])]},
        {"src": ["s", "q"], "tgt": ["", "a"], "is_system": 1},
        {"system_prompt": "s", "query": "q", "response": "a"},
        {"system": "s", "prompt": "q", "query": "other", "response": "a"},
    ]
    expected = "<system>s<end>\n<user>q<end>\n<assistant>«a<end>»\n"
    assert workshop.prepare(records).samples() == [expected] * 4


def test_flags_on_parts_and_on_the_users_text(workshop):
    details = [{"begin_offset": 1, "end_offset": 2, "train": True}]
    records = [
        {"messages": chat("q", [part("no ", train=False), part("yes")])},
        {"messages": chat("q", [part("yes"), part(" no", weight=0)])},
        {"messages": [*chat("q"), {"role": "gpt", "content": "abcd", "train_detail": details}]},
        {"messages": [chat("q")[0] | {"train": True}, chat("q", "a")[1]]},
        {"messages": [chat("q")[0] | {"weight": 1}, chat("q", "a")[1]]},
    ]
    assert workshop.prepare(records).samples() == [
        "<user>q<end>\n<assistant>no «yes<end>»\n",
        "<user>q<end>\n<assistant>«yes» no«<end>»\n",
        "<user>q<end>\n<assistant>a«bc»d«<end>»\n",
        "<user>«q»<end>\n<assistant>«a<end>»\n",
        "<user>q<end>\n<assistant>«a<end>»\n",
    ]


def test_records_with_only_bad_replies_are_dropped(workshop):
    records = [
        {"prompt": "q", "completion": "bad", "label": False},
        {"messages": chat("q", "bad"), "kto_tag": False},
        {"messages": flagged(loss=False)["messages"][:2]},
        {"prompt": "q", "completion": "a", "label": True},
    ]
    assert workshop.prepare(records).samples() == ["<user>q<end>\n<assistant>«a<end>»\n"]
    assert "marks no reply as one to train on: 3 samples" in workshop.report()


def test_parallel_calls_are_one_reply(workshop):
    calls = [json.dumps({"name": name, "arguments": {}}) for name in "fg"]
    apart = [{"role": "tool_call", "content": call} for call in calls]
    result = {"role": "tool_response", "content": "r"}
    records = [
        {"messages": [*chat("q", "hm"), *apart, result]},
        {"messages": [*chat("q", [part("hm"), *(part(c, "tool_call") for c in calls)]), result]},
        {"messages": [*chat("q"), chat("q", "hm")[1] | {"loss": False}, *apart, result]},
    ]
    written = f"<call>{calls[0]}<call>{calls[1]}<end>»\n<tool>r<end>\n"
    assert workshop.prepare(records).samples() == [
        f"<user>q<end>\n<assistant>{start}{written}" for start in ("«hm", "«hm", "hm«")
    ]


def test_a_string_that_looks_like_messages_is_text(workshop):
    text = json.dumps(chat("q", "a"))
    assert workshop.prepare([{"instruction": text, "output": text}]).samples() == [
        f"<user>{text}<end>\n<assistant>«{text}<end>»\n"
    ]


def test_a_chosen_conversation_has_its_prompt_once(workshop):
    whole = {"chosen": chat("q", "a"), "rejected": chat("q", "b")}
    records = [
        whole,
        whole | {"prompt": "q"},
        whole | {"prompt": "Q?"},
        whole | {"messages": chat("q")},
    ]
    records.append(
        {side: f"\n\nHuman: q\n\nAssistant: {m[1]['content']}" for side, m in whole.items()}
    )
    samples = workshop.prepare(records, fields={"response": "chosen"}).samples()
    assert samples == ["<user>q<end>\n<assistant>«a<end>»\n"] * 5


def test_a_base_model_takes_text_and_its_continuation(workshop):
    texts = [("q", False), ("a<end>", True), ("r", False)]
    segments = {"segments": [{"text": text, "label": label} for text, label in texts]}
    assert workshop.prepare([segments]).samples() == ["q«a<end>»r"]
    workshop.configure(chat_template=None)
    assert workshop.prepare([{"prompt": "q", "completion": " a"}]).samples() == ["q« a<end>»"]
    expected = HH + "« yes<end>»", HH + "« no<end>»"
    assert workshop.prepare(PAIRS[-2:], task="dpo").pairs() == [expected] * 2
    for record in (
        {"instruction": "q", "output": "a"},
        {"prompt": "q", "output": "a", "system": "s"},
    ):
        with pytest.raises(InputError, match="has no chat template"):
            workshop.prepare([record], bad_rows="skip")


@pytest.mark.parametrize(
    ("record", "task", "message"),
    [
        (flagged(loss_weight=0.5), "sft", "the loss_weight 0.5"),
        (flagged(train_detail=[{"begin_offset": 5}]), "sft", "the train_detail"),
        ({"src": ["q", "r"], "tgt": ["a"]}, "sft", "'src' has 2 turns, 'tgt' 1"),
        (PAIRS[6], "sft", "a preference pair, but task is sft"),
        (PAIRS[6] | {"sort": [1, 1]}, "dpo", "a higher number for the better one"),
        ({"messages": [{"role": "x", "content": ""}]}, "sft", "call_role"),
    ],
)
def test_what_is_ambiguous_is_refused(workshop, record, task, message):
    with pytest.raises(InputError, match=message):
        workshop.prepare([record], task=task)


def test_a_damaged_record_is_read_or_refused():
    draw = random.Random(0)
    junk = [None, "", "x", HH, 0, 1.5, True, [], {}, [[]], [None], [{}], chat("q"), [part("a")]]

    def damaged(value):
        if draw.random() < 0.1:
            return draw.choice(junk)
        if isinstance(value, dict):
            return {key: damaged(item) for key, item in value.items()}
        return [damaged(item) for item in value] if isinstance(value, list) else value

    read = 0
    for _ in range(5000):
        record = draw.choice(CHATS + PAIRS) | (
            draw.choice(CHATS + PAIRS) if draw.random() < 0.3 else {}
        )
        record = {key: damaged(value) for key, value in record.items()}
        for reader in read_chat, read_question, lambda fields: read_pair(fields, "dpo"):
            with suppress(RecordError):
                reader(Fields(record, FieldNames({})))
                read += 1
    assert 1000 < read < 14000
