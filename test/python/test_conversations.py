"""Records are recognised by their fields: text, Alpaca, ShareGPT, OpenAI's messages, and pairs."""

import json

import pytest

from lfc import InputError
from prepared import chat, prepare_files
from token_files import read_documents

SYSTEM = {"role": "system", "content": "s"}
TWO_TURNS = (
    "<system>s<end>\n<user>q<end>\n<assistant>«a<end>»\n<user>r\ni<end>\n<assistant>«42<end>»\n"
)


def share(*turns):
    return [{"from": role, "value": value} for role, value in turns]


SHAREGPT = share(("Human", "q"), ("GPT", "a"), ("HUMAN ", "r\ni"), ("gpt", "42"))
PARTS = [{"type": "text", "text": "r\n"}, {"type": "text", "text": "i"}]


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "r", "input": "i", "output": 42, "system": "s", "history": [["q", "a"]]},
        {"input": "r\ni", "completion": "42", "system": "s", "history": '[["q", "a"]]'},
        {"conversations": SHAREGPT, "system": "s", "tools": "[]"},
        {"messages": [SYSTEM, *chat("q", "a", PARTS, "42")], "system": "s", "output": ""},
        {"messages": [m | {"tool_calls": None} for m in [SYSTEM, *chat("q", "a", "r\ni", "42")]]},
        {"messages": [SYSTEM, *chat("q", "a", "r\ni")], "response": "42"},
    ],
)
def test_each_format_gives_the_same_conversation(workshop, record):
    assert workshop.prepare([record]).samples() == [TWO_TURNS]
    assert len(workshop.report().splitlines()) == 1


def test_replies_of_no_weight_or_within_a_prompt_do_not_count(workshop):
    weighted = chat("q", "a", "r", "b")
    weighted[1]["weight"] = 0
    records = [{"messages": weighted}, {"prompt": chat("q", "a", "r"), "completion": weighted[3:]}]
    expected = "<user>q<end>\n<assistant>a<end>\n<user>r<end>\n<assistant>«b<end>»\n"
    assert workshop.prepare(records).samples() == [expected] * 2


def test_sharegpt_and_openai_tools_reach_the_template_alike(workshop):
    tool, call = {"name": "f", "parameters": {}}, {"name": "f", "arguments": {"x": "é"}}
    turns = ("human", "q"), ("function_call", json.dumps(call)), ("observation", '{"y": 1}')
    quoted = {"function": call | {"arguments": json.dumps(call["arguments"])}}
    messages = [
        *chat("q"),
        {"role": "assistant", "content": None, "tool_calls": [quoted]},
        {"role": "tool", "content": {"y": 1}},
    ]
    records = [
        {"conversations": share(*turns), "tools": json.dumps([tool])},
        {"messages": messages, "tools": [{"type": "function", "function": tool}]},
    ]
    expected = (
        '<system>[{"type": "function", "function": {"name": "f", "parameters": {}}}]<end>'
        '<user>q<end>\n<assistant>«<call>{"name": "f", "arguments": {"x": "é"}}<end>»\n'
        '<tool>{"y": 1}<end>\n'
    )
    assert workshop.prepare(records).samples() == [expected] * 2


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_each_form_of_pair_counts_only_its_last_reply(workshop, task):
    good, bad = share(("gpt", "yes"), ("gpt", "no"))
    records = [
        {"conversations": SHAREGPT[:3], "chosen": good, "rejected": bad},
        {"prompt": chat("q", "a", "r\ni"), "chosen": [good], "rejected": bad},
        {"prompt": "r", "input": "i", "history": [["q", "a"]], "chosen": "yes", "rejected": "no"},
        {"prompt": "q", "chosen": [*SHAREGPT[:3], good], "rejected": [*SHAREGPT[:3], bad]},
    ]
    prompt = "<user>q<end>\n<assistant>a<end>\n<user>r\ni<end>\n<assistant>"
    expected = f"{prompt}«yes<end>»\n", f"{prompt}«no<end>»\n"
    assert workshop.prepare(records, task=task).pairs() == [expected] * 4
    assert len(list(workshop.prefix.parent.iterdir())) == 9


def test_fields_and_roles_can_be_named(workshop):
    expected = ["<user>q<end>\n<assistant>«a<end>»\n"]
    record = {"input": "q", "answer": "a", "output": "other", "id": 1}
    fields = {"prompt": "input", "response": "answer", "system": "persona"}
    assert workshop.prepare([record], fields=fields).samples() == expected
    assert workshop.report().splitlines()[1:] == [
        "data.fields.system is 'persona', but no such field was used",
        "fields not used: 'output', 'id'",
    ]

    record = {"log": [{"who": "Caller", "said": "q"}, {"who": "Agent", "said": "a"}]}
    fields = {"messages": "log", "role": "who", "content": "said"}
    fields |= {"user_role": "caller", "assistant_role": "agent"}
    assert workshop.prepare([record], fields=fields).samples() == expected

    record = {"messages": chat("q"), "chosen": "a", "rejected": "b"}
    assert workshop.prepare([record], fields={"response": "chosen"}).samples() == expected


def test_records_and_plain_files_are_documents_with_a_token_between(workshop):
    files = [
        workshop.write("a.jsonl", [{"text": "one"}, {"text": " "}, {"text": "two", "prompt": "p"}]),
        workshop.write("b.txt", "three"),
        workshop.write("c.csv", "id;text\n1;four"),
    ]
    prepare_files(files, workshop.model, workshop.prefix, task="pretrain")
    documents = [workshop.decode(ids) for ids in read_documents(workshop.prefix)]
    assert documents == ["one<end>", "two<end>", "three<end>", "four"]
    assert workshop.report().splitlines() == [
        "4 documents, 18 tokens",
        "dropped for having no text: 1 record, as at a.jsonl:2",
        "fields not used: 'prompt', 'id'",
    ]


def test_a_named_text_field_makes_chat_data_plain_text(workshop):
    record = {"instruction": "q", "output": "a", "text": "both"}
    with pytest.raises(InputError, match=r"chat data, but task is pretrain.*data\.fields\.text"):
        workshop.prepare([record], task="pretrain")
    workshop.prepare([record], task="pretrain", fields={"text": "text"})
    assert read_documents(workshop.prefix) == [list(b"both")]


PAIR = {"prompt": "q", "chosen": "a", "rejected": "b"}
CHAT = {"prompt": "q", "response": "a"}
BAD_CALL = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{x"}]}


@pytest.mark.parametrize(
    ("record", "keys", "message"),
    [
        (PAIR, {"task": "pretrain"}, "a preference pair, but task is pretrain; set task=dpo"),
        (PAIR, {}, "a preference pair, but task is sft"),
        (CHAT, {"task": "dpo"}, "no chosen and rejected replies, but task is dpo; set task=sft"),
        ({"text": "t"}, {}, "plain text, but task is sft; set task=pretrain"),
        ({"body": "t"}, {"task": "pretrain"}, "fields 'body', .* data.fields.text"),
        ({"problem": "q", "answer": "a"}, {}, "'problem', 'answer', .* data.fields.prompt"),
        ({"question": "q", "answer": "a"}, {}, "'question', 'answer', .* data.fields.response"),
        (PAIR | {"rejected": None}, {"task": "dpo"}, "data.fields.rejected"),
        (PAIR | {"prompt": None}, {"task": "dpo"}, "data.fields.prompt"),
        (
            PAIR | {"chosen": chat("q", "a"), "rejected": chat("r", "b")},
            {"task": "dpo"},
            "their prompts differ",
        ),
        (CHAT, {"fields": {"response": "anser"}}, "data.fields.response is 'anser', but"),
        (CHAT, {"fields": {"promt": "q"}}, "data.fields.promt .* did you mean prompt"),
        (CHAT, {"fields": {"prompt": 3}}, "data.fields.prompt is 3"),
        (CHAT, {"fields": {"prompt": "q", "response": "Q"}}, "are both 'Q'"),
        (CHAT | {"output": "b"}, {}, "'response' and 'output' could be the response"),
        (CHAT | {"response": True}, {}, "'response' must be text, but is True"),
        (CHAT | {"history": ["q"]}, {}, "history must hold"),
        (CHAT | {"tools": "none"}, {}, "tools must be a list"),
        (CHAT | {"tools": [{}]}, {}, "a tool must be an object with a name"),
        ({"messages": chat("q")}, {}, "no reply of the assistant"),
        ({"messages": ["q"]}, {}, "message 1 of 'messages' must be an object"),
        ({"messages": [{"who": "user"}]}, {}, "data.fields.role"),
        ({"messages": share(("critic", "c"))}, {}, "the role 'critic'"),
        ({"messages": chat("q", None)}, {}, "message 2 of 'messages' has no content"),
        ({"messages": chat([{"type": "image"}], "a")}, {}, "must be text"),
        ({"messages": [*chat("q"), BAD_CALL]}, {}, "the call to f must be JSON"),
        ({"messages": [SYSTEM | {"weight": 0.5}]}, {}, "the weight 0.5"),
        ({"messages": [SYSTEM, *chat("q", "a")], "system": "t"}, {}, "another system message"),
        ({"text": "t"}, {"task": "pretrain", "template": "a"}, "data.template is set"),
    ],
)
def test_records_that_do_not_fit_are_refused(workshop, record, keys, message):
    with pytest.raises(InputError, match=message):
        workshop.prepare([record], **keys)
