"""Exactly the replies and their stop tokens count, with templates of every habit.

Each case gives the whole sample, with what must count between « and ».
"""

import json

import pytest
from tokenizers import Tokenizer, processors

from lfc import InputError
from prepared import chat

ASK = "{% if add_generation_prompt %}<assistant>{% endif %}"


def each(body, end=ASK, start=""):
    return start + "{% for m in messages %}" + body + "{% endfor %}" + end


def turns(content, end=ASK):
    return each("<{{ m.role }}>{{ " + content + " }}<end>", end)


def calling(content="", arguments=None):
    call = {"name": "f", "arguments": arguments or {"x": 1}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


RESULT = {"role": "tool", "content": "r"}
SYSTEM = {"role": "system", "content": "s"}
ANSWER = "m.content.split('</think>')[-1]"
THINKING = each(
    "<{{ m.role }}>{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<end>",
    "{% if add_generation_prompt %}<assistant>"
    "{% if think is false %}<think></think>{% endif %}{% endif %}",
)
SYSTEM_MOVES = each(
    "{% if m.role == 'user' %}[{% if loop.last %}{{ messages[0].content }}|{% endif %}"
    "{{ m.content }}]{% elif m.role == 'assistant' %}{{ m.content }}<end>{% endif %}",
    end="",
)
LAST_CLOSES_ITS_OWN_WAY = each(
    "<{{ m.role }}>{{ m.content }}{{ '<end>' if loop.last and m.role != 'user' else '<pause>' }}"
)

CASES = {
    "the user says what the reply says": (
        turns("m.content"),
        chat("<assistant>a<end>", "a", "a", "a<end><assistant>a", "a"),
        "<user><assistant>a<end><end><assistant>«a<end>»<user>a<end>"
        "<assistant>«a<end><assistant>a<end>»<user>a<end>",
    ),
    "trimmed": (
        turns("m.content | trim"),
        chat(" q ", "\n a \n", "r", " "),
        "<user>q<end><assistant>«a<end>»<user>r<end><assistant>«<end>»",
    ),
    "white space kept": (
        each("<{{ m.role }}>\n{{ m.content }}<end>\n", ASK.replace(">", ">\n")),
        chat("q\n", "\n a \n", "r", "b"),
        "<user>\nq\n<end>\n<assistant>\n«\n a \n<end>»\n<user>\nr<end>\n<assistant>\n«b<end>»\n",
    ),
    "rewritten": (
        turns("m.content | upper | tojson"),
        chat("q", 'a"', "r", "b"),
        '<user>"Q"<end><assistant>«"A\\""<end>»<user>"R"<end><assistant>«"B"<end>»',
    ),
    "its end removed": (
        turns("m.content.split('#')[0]"),
        chat("q#1", "a#2", "r", "b#3"),
        "<user>q<end><assistant>«a<end>»<user>r<end><assistant>«b<end>»",
    ),
    "a generation prompt that is no prefix": (
        turns(ANSWER, ASK.replace(">", "><think>")),
        chat("q", "<table>", "r", "<tt>"),
        "<user>q<end><assistant>«<table><end>»<user>r<end><assistant>«<tt><end>»",
    ),
    "a generation prompt that runs into the reply": (
        turns("m.content", ASK.replace(">", "><think>")),
        chat("q", "<think>t</think>a"),
        "<user>q<end><assistant>«<think>t</think>a<end>»",
    ),
    "a call where the generation prompt has thinking": (
        each(
            "<{{ m.role }}>{{ '<think>' if m.role == 'assistant' and loop.last else '' }}"
            "{{ m.content }}{% for c in m.tool_calls %}<try>{{ c.function.name }}{% endfor %}<end>",
            ASK.replace(">", "><think>"),
        ),
        [*chat("q"), calling(), RESULT],
        "<user>q<end><assistant>«<try>f<end>»<tool>r<end>",
    ),
    "a call that is written only if its content is null": (
        turns("m.tool_calls[0].function.name if m.content is none else m.content"),
        [*chat("q"), calling(), RESULT],
        "<user>q<end><assistant>«f<end>»<tool>r<end>",
    ),
    "a header at the end, and a stop token that the model does not list": (
        each("<{{ m.role }}>{{ m.content }}<pause>", end="<assistant>"),
        chat("q", "a", "r", "b"),
        "<user>q<pause><assistant>«a<pause>»<user>r<pause><assistant>«b<pause>»<assistant>",
    ),
    "no generation prompt": (
        turns("m.content", end=""),
        chat("q", "a", "r", "b"),
        "<user>q<end><assistant>«a<end>»<user>r<end><assistant>«b<end>»",
    ),
    "a generation prompt whether asked or not": (
        turns("m.content", end="<assistant>"),
        chat("q", "a", "r", "b"),
        "<user>q<end><assistant>«a<end>»<user>r<end><assistant>«b<end>»<assistant>",
    ),
    "a system message that moves": (
        SYSTEM_MOVES,
        [SYSTEM, *chat("q", "a", "r", "b")],
        "[q]«a<end>»[r]«b<end>»",
    ),
    "an empty message that is left out": (
        each("{% if m.content %}<{{ m.role }}>{{ m.content }}<end>{% endif %}"),
        [SYSTEM | {"content": ""}, *chat("q", "a", "", "b")],
        "<user>q<end><assistant>«a<end>»<assistant>«b<end>»",
    ),
    "the assistant first, and twice": (
        each("<{{ m.role }}>{{ m.content }}<end>", start="<s>"),
        [*chat("", "a")[1:], *chat("", "b", "q", "c")[1:]],
        "<s><assistant>«a<end>»<assistant>«b<end>»<user>q<end><assistant>«c<end>»",
    ),
    "numbered turns": (
        each(
            "{{ loop.index }}:{{ m.content }}<end>",
            "{% if add_generation_prompt %}{{ messages | length + 1 }}:{% endif %}",
        ),
        chat("q", "a", "r", "b"),
        "1:q<end>2:«a<end>»3:r<end>4:«b<end>»",
    ),
    "no special tokens": (
        each("### {{ m.role }}:\n{{ m.content }} END\n\n", end=""),
        chat("q", "a", "r", "b"),
        "### user:\nq END\n\n### assistant:\n«a END»\n\n### user:\nr END\n\n"
        "### assistant:\n«b END<end>»",
    ),
    "the last turn closes in its own way": (
        LAST_CLOSES_ITS_OWN_WAY,
        chat("q", "a", "r", "b"),
        "<user>q<pause><assistant>«a<pause>→<end>»<user>r<pause><assistant>«b<end>»",
    ),
    "a stop token after the whole conversation": (
        each("<{{ m.role }}>{{ m.content }}<pause>\n", ASK.replace("{% e", "{% else %}<end>{% e")),
        chat("q", "a", "r", "b"),
        "<user>q<pause>\n<assistant>«a<pause>»\n<user>r<pause>\n<assistant>«b<pause>\n<end>»",
    ),
    "a call, named again by its result": (
        each(
            "<{{ m.role }}>{% if m.role == 'tool' %}"
            "{{ loop.previtem.tool_calls[0].function.name }}={% endif %}{{ m.content }}"
            "{% for c in m.tool_calls %}<call>{{ c.function.name }}({{ c.function.arguments.x }})"
            "{% endfor %}{{ '<pause>' if m.tool_calls else '<end>' }} "
        ),
        [*chat("q"), calling("hm"), RESULT, *chat("", "a")[1:]],
        "<user>q<end> <assistant>«hm<call>f(1)<pause>» <tool>f=r<end> <assistant>«a<end>» ",
    ),
    "arguments that must stay a string": (
        turns("m.content + (m.tool_calls[0].function.arguments if m.tool_calls else '')"),
        [*chat("q"), calling(arguments='{"f":1}'), RESULT],
        '<user>q<end><assistant>«{"f":1}<end>»<tool>r<end>',
    ),
    "calls and results that the template does not know": (
        each("{% if m.role != 'tool' %}<{{ m.role }}>{{ m.content }}<end>{% endif %}"),
        [*chat("q"), calling(), RESULT, *chat("", "a")[1:]],
        "<user>q<end><assistant><end><assistant>«a<end>»",
    ),
    "a template that insists on a system message": (
        "{{ '' if messages[0].role == 'system' else raise_exception('no') }}"
        + each("<{{ m.role }}>{{ m.content }}<end>\n", end=""),
        [SYSTEM, *chat("q", "a", "r", "b")],
        "<system>s<end>\n<user>q<end>\n<assistant>«a<end>»\n<user>r<end>\n<assistant>«b<end>»\n",
    ),
}


def prepare(workshop, source, messages, **keys):
    workshop.add_tokens("<pause>")
    workshop.configure(chat_template=source)
    return workshop.prepare([{"messages": messages}], **keys)


@pytest.mark.parametrize("case", CASES)
def test_replies_and_their_stop_tokens_count(workshop, case):
    source, messages, expected = CASES[case]
    assert prepare(workshop, source, messages).samples() == [expected]


def test_what_the_generation_prompt_gives_does_not_count(workshop):
    prepare(workshop, THINKING, chat("q", "a"), template_arguments={"think": False})
    assert workshop.samples() == ["<user>q<end><assistant><think></think>«a<end>»"]
    prepare(workshop, THINKING, chat("q", "a"), template_arguments={"think": True})
    assert workshop.samples() == ["<user>q<end><assistant>«<think></think>a<end>»"]


def test_the_next_turns_first_token_counts_if_it_stops_the_model(workshop):
    stops = {"eos_token_id": [workshop.tokenizer.token_to_id("<user>")]}
    workshop.write("model/generation_config.json", json.dumps(stops))
    prepare(workshop, each("<{{ m.role }}>{{ m.content }}"), chat("q", "a", "r", "b"))
    assert workshop.samples() == ["<user>q<assistant>«a<user>»r<assistant>«b<user>»"]


def test_the_last_reply_ends_in_a_stop_token_that_the_template_does_not_write(workshop):
    source = each(
        "<{{ m.role }}>{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}"
    )
    assert prepare(workshop, source, chat("q", "a")).samples() == ["<user>q<assistant>«a<end>»"]
    assert workshop.prepare([{"messages": chat("q", "a", "r")}]).samples() == [
        "<user>q<assistant>«a<end>»"
    ]
    stops = [workshop.tokenizer.token_to_id(token) for token in ("<user>", "<tool>")]
    workshop.write("model/generation_config.json", json.dumps({"eos_token_id": stops}))
    assert prepare(workshop, source, [*chat("q"), calling()]).samples() == [
        "<user>q<assistant>«f<tool>»"
    ]
    pair = [{"prompt": "q", "chosen": "a", "rejected": "b"}]
    assert workshop.prepare(pair, task="dpo").samples("chosen_") == ["<user>q<assistant>«a<user>»"]
    assert workshop.prepare(pair, task="reward").samples("chosen_") == ["<user>q<assistant>«a»"]


def test_a_chat_with_its_own_begin_and_end_tokens_has_each_once(workshop):
    source = each("{{ m.content }}{{ eos_token if m.role != 'user' }}", "", "{{ bos_token }}")
    assert prepare(workshop, source, chat("<s>q", "a<end>\n")).samples() == ["<s>q«a<end>»"]


def thinks(key):
    messages = chat("q", "a", "r", "b", "s", "c")
    for message, thinking in (messages[1], "t"), (messages[5], "u"):
        message |= (
            {key: thinking}
            if key
            else {"content": f"<think>{thinking}</think>" + message["content"]}
        )
    return messages


KEYED = turns("('<think>%s</think>' % m.reasoning_content if loop.last else '') + m.content")


@pytest.mark.parametrize(
    ("source", "key"),
    [
        (KEYED, "reasoning_content"),
        (KEYED, "thinking"),
        (turns(f"m.content if loop.last else {ANSWER}"), None),
        (turns(ANSWER, ASK.replace(">", "><think>")), None),
    ],
)
def test_a_reply_counts_only_where_it_has_its_thinking(workshop, source, key):
    assert prepare(workshop, source, thinks(key)).samples() == [
        "<user>q<end><assistant>«<think>t</think>a<end>»",
        "<user>q<end><assistant>a<end><user>r<end><assistant>«b<end>»"
        "<user>s<end><assistant>«<think>u</think>c<end>»",
    ]
    assert "keeps only the latest thinking: 1 conversation" in workshop.report()


def test_thinking_goes_into_the_text_for_a_template_that_has_it_there(workshop):
    assert prepare(workshop, turns(ANSWER), thinks("reasoning")[:2]).samples() == [
        "<user>q<end><assistant>«<think>\nt\n</think>\n\na<end>»"
    ]


def test_another_models_thinking_tags_become_the_templates_own(workshop):
    source = turns("('[%s]' % m.thinking if m.thinking and loop.last else '') + m.content")
    assert prepare(workshop, source, thinks(None)[:4]).samples() == [
        "<user>q<end><assistant>«[t]a<end>»",
        "<user>q<end><assistant>a<end><user>r<end><assistant>«b<end>»",
    ]
    assert "rewrote" not in workshop.report()
    assert prepare(workshop, source, chat("q", "type </think> now")).samples() == [
        "<user>q<end><assistant>«type </think> now<end>»"
    ]


# As gpt-oss's: one call in a reply, whose text is thinking and goes once an answer follows.
ONE_CALL = each(
    "<{{ m.role }}>{% if m.tool_calls %}"
    "{{ raise_exception('not both') if m.content and m.thinking else '' }}"
    "{{ (m.content or m.thinking) if loop.revindex <= 2 else '' }}"
    "<call>{{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments.x }}"
    "{% else %}{{ m.thinking if loop.last else '' }}{{ m.content }}{% endif %}<end>"
)
# As Gemma 4's: results are within the reply that asked for them, and before its text.
RESULTS_WITHIN = each(
    "{% if m.role != 'tool' %}<{{ m.role }}>"
    "{% for c in m.tool_calls %}{{ m.reasoning }}<call>{{ c.function.name }}{% endfor %}"
    "{% if m.tool_calls and not loop.last %}<tool>{{ loop.nextitem.content }}{% endif %}"
    "{{ m.content }}<end>{% endif %}"
)


def test_parallel_calls_go_one_by_one_where_the_template_writes_only_the_first(workshop):
    calls = [{"id": f"c{x}", "name": "f", "arguments": {"x": x}} for x in (1, 2)]
    results = [{"role": "tool", "tool_call_id": f"c{x}", "content": f"r{x}"} for x in (2, 1)]
    messages = [*chat("q"), calling() | {"tool_calls": calls}, *results, *chat("", "a")[1:]]
    expected = (
        "<user>q<end><assistant>«<call>f1<end>»<tool>r1<end>"
        "<assistant>«<call>f2<end>»<tool>r2<end><assistant>«a<end>»"
    )
    assert prepare(workshop, ONE_CALL, messages).samples() == [expected]


@pytest.mark.parametrize(
    ("source", "keys", "first", "history"),
    [
        (ONE_CALL, {}, "s<call>f1", "<call>f1<end><tool>r"),
        (ONE_CALL, {"reasoning": "t"}, "t\n\ns<call>f1", "<call>f1<end><tool>r"),
        (RESULTS_WITHIN, {}, "<call>fs", "<call>f<tool>rs"),
        (RESULTS_WITHIN, {"thinking": "t"}, "t<call>fs", "t<call>f<tool>rs"),
    ],
)
def test_text_beside_a_call_counts_as_it_was_generated(workshop, source, keys, first, history):
    messages = [*chat("q"), calling("s") | keys, RESULT, *chat("", "a")[1:]]
    assert prepare(workshop, source, messages).samples() == [
        f"<user>q<end><assistant>«{first}<end>»",
        f"<user>q<end><assistant>{history}<end><assistant>«a<end>»",
    ]


def test_a_reply_whose_thinking_has_no_place_does_not_count(workshop):
    assert prepare(workshop, turns("m.content"), thinks("reasoning")).samples() == [
        "<user>q<end><assistant>a<end><user>r<end><assistant>«b<end>»<user>s<end><assistant>c<end>"
    ]
    with pytest.raises(InputError, match=r"(?s)no counted token.*no place for thinking"):
        prepare(workshop, turns("m.content"), thinks("reasoning")[:2])


@pytest.mark.parametrize("written", ["'' + arguments", "arguments", "arguments | tojson"])
@pytest.mark.parametrize("arguments", [{"x": "é"}, '{"x": "é"}'])
def test_arguments_are_written_as_json_once(workshop, written, arguments):
    source = each(
        "<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
        "{% set arguments = c.function.arguments %}{{ " + written + " }}{% endfor %}<end>"
    )
    assert prepare(workshop, source, [*chat("q"), calling(arguments=arguments)]).samples() == [
        '<user>q<end><assistant>«f{"x": "é"}<end>»'
    ]


def test_offsets_that_a_tokenizer_trims_or_stretches_do_not_move_the_mask(workshop):
    workshop.tokenizer = Tokenizer.from_file(str(workshop.model / "tokenizer.json"))
    workshop.tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    assert prepare(workshop, turns("m.content"), chat("q", " a")).samples() == [
        "<user>q<end><assistant>« a<end>»"
    ]
    workshop.add_tokens("<assistant>", rstrip=True)
    assert prepare(workshop, turns("m.content"), chat("q", " a")).samples() == [
        "<user>q<end><assistant>«a<end>»"
    ]


@pytest.mark.parametrize(
    ("case", "line"),
    [
        ("trimmed", "the template trimmed white space from 1 reply, as at rows.jsonl:1"),
        ("trimmed", "only the stop token counts in 1 empty reply, as at rows.jsonl:1"),
        ("rewritten", "the template removed or rewrote text of 2 replies"),
        ("a system message that moves", "left out 1 system, user or tool message, as at"),
        ("calls and results that the template does not know", "removed 1 tool call, as at"),
        (
            "a header at the end, and a stop token that the model does not list",
            "ends a reply with '<pause>', and the model's files stop it only at <end>",
        ),
    ],
)
def test_what_a_template_takes_away_is_reported(workshop, case, line):
    assert line in prepare(workshop, *CASES[case][:2]).report()


def test_the_report_quotes_the_text_that_was_removed(workshop):
    prepare(workshop, turns("m.content.split('#')[-1]"), chat("q", "Let me see.#It is four."))
    assert workshop.report().endswith("rows.jsonl:1: 'Let me see.#'\n")


def test_tools_that_a_template_ignores_are_reported(workshop):
    workshop.configure(chat_template=turns("m.content"))
    workshop.prepare([{"messages": chat("q", "a"), "tools": [{"name": "f"}]}])
    assert "takes no tools, and left out those of 1 sample" in workshop.report()


def test_a_template_that_writes_no_reply_is_refused(workshop):
    with pytest.raises(InputError, match=r"(?s)no counted token.*the template left no reply"):
        prepare(workshop, "{{ messages[0].content }}", chat("q", "a"))


def test_a_reply_that_cannot_be_placed_is_refused_and_not_guessed(workshop):
    source = "{{ raise_exception('no') if messages | length < 4 else '' }}" + turns("m.content")
    with pytest.raises(InputError, match="cannot tell where message 2, a reply, starts"):
        prepare(workshop, source, chat("q", "a", "r", "b"))
