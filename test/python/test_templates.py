"""Chat templates: where they come from, what they may do, and that ids are transformers'."""

import json

import pytest
import transformers

from lfc import InputError
from lfc.chat.templates import ChatTemplate
from prepared import chat, prepare_files

RECORD = {"messages": chat("q", "a")}


def plain(start):
    return start + "{% for m in messages %}{{ m.content }}<end>{% endfor %}"


def served_ids(model, messages, **keys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template(messages, return_dict=False, **keys)


def test_ids_are_those_of_transformers(workshop):
    source = """\
{{ bos_token }}{{ unk_token }}{{ documents }}{{ strftime_now("%Y") | length }}
  {% if not mood is defined %}{% set mood = "calm" %}{% endif %}
{{ tools | tojson(indent=1) }}{{ mood }}<late>
{% for m in messages %}
  {% if m.role == "system" %}{% continue %}{% endif %}
  {% generation %}{{ m.role }}: {{ m.content | trim }}{{ eos_token }}{% endgeneration %}
{% endfor %}
"""
    late = {str(workshop.tokenizer.get_vocab_size()): {"content": "<late>", "special": True}}
    bos = {"__type": "AddedToken", "content": "<s>"}
    workshop.configure(chat_template=source, added_tokens_decoder=late, bos_token=bos)
    tools = [{"type": "function", "function": {"name": "<é>", "about": "a & b"}}]
    messages = [{"role": "system", "content": "s"}, *chat(" q<end> ", "a\n", "r", "🙂")]
    for arguments in ({}, {"mood": "glad"}):
        workshop.prepare([{"messages": messages, "tools": tools}], template_arguments=arguments)
        expected = served_ids(workshop.model, messages, tools=tools, **arguments)
        assert workshop.sequences("input_ids") == [expected]


def test_a_file_comes_before_the_models_own_templates(workshop):
    def starts(file=None):
        template = ChatTemplate.load(workshop.model, file, {})
        return [template.render(chat("q"), tools)[0] for tools in (None, [{"name": "f"}])]

    named = [("tool_use", plain("T")), ("default", plain("D"))]
    workshop.configure(chat_template=[{"name": n, "template": t} for n, t in named])
    assert starts() == ["D", "T"]
    workshop.write("model/chat_template.jinja", plain("J"))
    assert starts() == ["J", "J"]
    (workshop.model / "additional_chat_templates").mkdir()
    workshop.write("model/additional_chat_templates/tool_use.jinja", plain("U"))
    assert starts() == ["J", "U"]
    assert starts(workshop.write("mine.jinja", plain("\ufeffF"))) == ["F", "F"]


def test_special_tokens_map_names_tokens_in_older_folders(workshop):
    workshop.write(
        "model/special_tokens_map.json", json.dumps({"bos_token": {"content": "<tool>"}})
    )
    workshop.configure(chat_template=plain("{{ bos_token }}"))
    assert workshop.prepare([RECORD]).samples() == ["<tool>q<end>«a<end>»"]


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        (None, {}, "has no chat template; set data.template"),
        ([1], {}, "chat_template must be a string"),
        ("{{ messages }}\n{% if %}", {}, "not valid Jinja, at its line 2"),
        ("{{ .Prompt }}", {}, "not valid Jinja"),
        ("Hello", {}, "never reads `messages`"),
        (plain("{{ think }}"), {"thinking": True}, "no variable thinking, only think"),
        (plain(""), {"messages": []}, "no variable messages"),
        (plain("{{ raise_exception('No.') }}"), {}, "rows.jsonl:1: .* the messages: No; change"),
        (plain("{{ messages.__class__.__name__ }}"), {}, "'__class__' of 'list' object is unsafe"),
        (plain("{{ raise_exception.__globals__.json }}"), {}, "unsafe"),
        (plain("{{ messages.pop() }}"), {}, "unsafe"),
        (plain("{% include 'tokenizer.json' %}"), {}, "no loader"),
    ],
)
def test_faulty_and_unsafe_templates_are_refused(workshop, source, arguments, message):
    workshop.configure(chat_template=source)
    with pytest.raises(InputError, match=message):
        workshop.prepare([RECORD], template_arguments=arguments)


def test_a_missing_file_is_named(workshop):
    with pytest.raises(InputError, match=r"template is gone\.jinja, which cannot be read"):
        workshop.prepare([RECORD], template="gone.jinja")
    with pytest.raises(InputError, match=r"data\.path: cannot read gone\.jsonl"):
        prepare_files(["gone.jsonl"], workshop.model, workshop.prefix)


def test_no_code_in_the_models_folder_is_run(workshop):
    trace = workshop.folder / "ran"
    workshop.write("model/own.py", f"open({str(trace)!r}, 'w').close()")
    workshop.configure(tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    assert workshop.prepare([RECORD]).samples() == ["<user>q<end>\n<assistant>«a<end>»\n"]
    assert not trace.exists()
