"""The Python side of `lfc generate`, against a stand-in for the compiled model."""

import gzip
import io
import json
import random
import subprocess
import sys

import pytest
import torch
import transformers

from harness import BYTE_MODEL, ROOT
from inference_models import GENERATE, STYLES, make_model, make_tokenizer
from lfc import InputError
from lfc.data.vocabulary import Vocabulary
from lfc.generate import generation
from lfc.generate.streaming import StopFilter, TextStream
from stand_in_server import StandIn, in_process, scripted_logits, transformers_logits


class Session:
    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self.monkeypatch, self.capsys = folder, monkeypatch, capsys
        self.model, self.tokenizer = make_model(folder, "byte-fallback")
        self.logits = transformers_logits(self.model)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def recite(self, text):
        """From now on the model answers any prompt with this text."""
        ids = self.encode(text)

        def script(sequence):
            prompt = [r for r in self.server.requests if "start" in r][-1]["start"][0]
            return ids[len(sequence) - len(prompt)]

        self.logits = scripted_logits(script, self.tokenizer.get_vocab_size())

    def run(self, batch=2, length=128, stdin=b"", **keys):
        self.server = StandIn(self.logits, batch, length)
        self.monkeypatch.setattr(generation, "Server", in_process(self.server))
        self.monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        generation.main(GENERATE | {"model": str(self.folder)} | keys)
        return self.capsys.readouterr()

    def results(self, **keys):
        return [json.loads(line) for line in self.run(json=True, **keys).out.split("\n")[:-1]]

    def prompts(self):
        return [
            sequence for request in self.server.requests for sequence in request.get("start", [])
        ]


@pytest.fixture
def session(tmp_path, monkeypatch, capsys):
    return Session(tmp_path, monkeypatch, capsys)


@pytest.mark.parametrize("style", STYLES)
def test_streamed_pieces_are_whole_characters_with_their_spaces(style):
    tokenizer, generator = make_tokenizer(style), random.Random(0)
    parts = ["the", " License", " ", "  ", "\n", "中文", "🙂", "é", " of", "<end>"]
    for _ in range(100):
        prompt = tokenizer.encode("Work" + generator.choice(parts)).ids
        text = "".join(generator.choices(parts, k=12))
        new = tokenizer.encode(text, add_special_tokens=False).ids
        stream = TextStream(tokenizer.decode, prompt)
        pieces = [stream.add(token) for token in new]
        assert stream.finish() == ""
        assert tokenizer.decode(prompt) + "".join(pieces) == tokenizer.decode(prompt + new)


def test_a_bad_byte_spoils_nothing_else():
    stream = TextStream(Vocabulary(BYTE_MODEL).decode, b"x")
    pieces = [stream.add(byte) for byte in b"a\xff\xc3\xa9b\xe4"]
    assert [*pieces, stream.finish()] == ["a", "", "", "\ufffdé", "b", "", "\ufffd"]


def test_the_start_of_a_stop_text_is_held_back_until_it_is_settled():
    stops = StopFilter(["END", "\n\n"])
    assert [stops.add(piece) for piece in ("a E", "N", "E\n", "\nb")] == ["a ", "", "ENE", ""]
    assert stops.stopped
    assert StopFilter(["END"]).add("EN", last=True) == "EN"


def test_greedy_ids_are_those_of_transformers_in_the_order_of_the_prompts(session):
    prompts = ["The Work", "a", "You may reproduce and distribute", "<s>Once", ""]
    results = session.results(prompts=prompts)
    # Those that wait take the places of those that end.
    assert [len(r["start"]) for r in session.server.requests if "start" in r] == [2]
    for prompt, result in zip(prompts, results, strict=True):
        ids = session.tokenizer.encode(prompt, add_special_tokens="<s>" not in prompt).ids
        expected = session.model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)
        assert result["ids"] == expected[0, len(ids) :].tolist()


def test_one_prompt_is_printed_as_its_tokens_come(session, monkeypatch):
    session.recite("of the Work</s>")
    shown = []
    monkeypatch.setattr(
        generation, "show", lambda t: shown.append((t, len(session.server.requests)))
    )
    messages = session.run(stdin=b"\xef\xbb\xbfCopies\r\n").err
    assert session.prompts() == [session.tokenizer.encode("Copies").ids]
    assert shown == [(" of", 1), (" the", 2), (" Work", 3), ("\n", 4)]
    assert f"prompt: {len(session.prompts()[0])} tokens" in messages
    assert "decode: 3 tokens" in messages


@pytest.mark.parametrize(
    ("keys", "text", "reason"),
    [
        ({}, " of the Work", "stop_token"),
        ({"max_tokens": 2}, " of the", "max_tokens"),
        ({"max_tokens": 2, "stop": ["the end"]}, " of the", "max_tokens"),
        ({"stop": ["Work", "he W"]}, " of t", "stop_text"),
        ({"length": 3}, " of the", "length"),
    ],
)
def test_a_result_says_why_it_stopped(session, keys, text, reason):
    session.recite("of the Work</s>")
    [result] = session.results(prompts=["the"], **keys)
    assert (result["text"], result["stop"], result["prompt_tokens"]) == (text, reason, 2)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_stop_ids_come_from_each_file(session, file):
    session.recite("of the Work</s>")
    (session.folder / file).write_text(json.dumps({"eos_token_id": [2, *session.encode("Work")]}))
    assert session.run(prompts=["a"]).out == " of the\n"


def test_samples_depend_on_the_seed_and_the_number_but_not_on_the_batch(session):
    keys = {"prompts": ["the"] * 3, "temperature": 1.0, "top_k": 5, "top_p": 0.9}
    results = session.results(batch=1, **keys)
    assert {"top_k": 5, "top_p": 0.9}.items() <= session.server.requests[0].items()
    assert session.results(batch=3, **keys) == results
    assert len({tuple(result["ids"]) for result in results + session.results(seed=1, **keys)}) == 6


def test_a_conversation_keeps_its_turns_and_stops_at_the_end_of_one(session):
    session.recite("the Work<end>more")
    printed = session.run(chat=True, system="Be brief", stdin=b"Hello\n\nAgain\n")
    assert printed.out == "the Work\nthe Work\n"
    turns = {"system": "Be brief", "user": "Hello", "assistant": "the Work"}
    messages = [{"role": r, "content": c} for r, c in [*turns.items(), ("user", "Again")]]
    reference = transformers.AutoTokenizer.from_pretrained(session.folder)
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)
    assert session.prompts()[1] == expected["input_ids"]


def test_a_calls_arguments_are_rendered_alike_as_an_object_and_as_a_string(session):
    source = (
        "{% for m in messages %}{{ m.tool_calls[0].function | tojson if m.tool_calls }}{% endfor %}"
    )
    (session.folder / "chat_template.jinja").write_text(source)
    calls = [{"name": "f", "arguments": arguments} for arguments in ({"x": 1}, '{"x":1}')]
    result = {"role": "tool", "content": "r"}
    records = [
        {"messages": [{"role": "assistant", "tool_calls": [call]}, result]} for call in calls
    ]
    (session.folder / "p.json").write_text(json.dumps(records))
    session.run(prompt_file=str(session.folder / "p.json"), max_tokens=1)
    assert session.prompts() == [session.encode(json.dumps(calls[0]))] * 2


def test_a_long_conversation_forgets_its_oldest_turns_and_says_so(session):
    session.recite("the<end>")
    printed = session.run(chat=True, length=64, stdin=b"first\nsecond\nthird\nfourth\n")
    last = session.tokenizer.decode(session.prompts()[-1])
    assert "fourth" in last and "third" in last and "first" not in last
    assert "turns are forgotten" in printed.err


@pytest.mark.parametrize(
    ("name", "content", "second"),
    [
        ("p.txt", "one\r\n\r\ntwo\u2028x".encode("utf-16"), "<s>two\u2028x"),
        ("p.jsonl", b'{"prompt": "one"}\n\n{"prompt": "two", "messages": null}', "<s>two"),
        (
            "p.jsonl",
            b'[{"prompt": "one"},\n{"messages": [{"role": "User", "content": "two"}]}]',
            "<s>user: two<end>\nassistant:",
        ),
        (
            "p.jsonl",
            b'{"prompt": "one"}\n{"system": "s", "conversations": [{"from": "human", "value": '
            b'[{"type": "text", "text": "two"}]}]}',
            "<s>system: s<end>\nuser: two<end>\nassistant:",
        ),
        ("p.ndjson.gz", gzip.compress(b'{"prompt": "one"}\n{"prompt": "two"}'), "<s>two"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,  # gzip's hold the time
)
def test_prompt_files(session, name, content, second):
    (session.folder / name).write_bytes(content)
    session.run(prompt_file=str(session.folder / name), max_tokens=1)
    assert session.prompts() == [session.encode("<s>one"), session.encode(second)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"prompts": []}, "there is no prompt"),
        ({"prompts": [], "stdin": b"caf\xe9"}, "0xe9, which is not valid UTF-8"),
        ({"prompts": ["a", "the " * 20], "length": 8}, r"--prompt 2: .* 22 tokens.* --length is 8"),
        ({"prompts": ["\udce9"]}, "not a character"),
        ({"prompt_file": "absent.txt"}, "--prompts is absent.txt"),
        ({"max_tokens": 0}, "--max-tokens is 0"),
        ({"temperature": -1}, "--temperature is -1"),
        ({"temperature": 1, "top_p": 0}, "--top-p is 0"),
        ({"top_k": 5}, "--top-k is 5, but --temperature is 0"),
        ({"stop": [""]}, "--stop is empty"),
        ({"system": "Be brief"}, "--system .* add --chat"),
        ({"chat": True, "model": str(BYTE_MODEL)}, "no chat template.* --template"),
    ],
)
def test_bad_settings_are_refused_before_any_text(session, keys, message):
    with pytest.raises(InputError, match=message):
        session.run(**{"prompts": ["a"]} | keys)
    assert not session.server.requests


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": ', "not valid JSON"),
        ('{"text": "a"}', "needs a `prompt`"),
        ('{"prompt": "a", "messages": []}', "both"),
        ('{"messages": [{"role": "user"}]}', "has no content"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "the assistant's"),
    ],
)
def test_a_broken_record_is_named_by_its_line(session, line, message):
    (session.folder / "p.jsonl").write_text(f'{{"prompt": "a"}}\n\n{line}\n')
    with pytest.raises(InputError, match=f"p.jsonl:3: .*{message}"):
        session.run(prompt_file=str(session.folder / "p.jsonl"))


GREETING = """print('{"batch": 1, "length": 8, "images": false}', flush=True); input(); """


@pytest.mark.parametrize(
    ("server", "keys", "status", "output", "messages"),
    [
        (GREETING + """print('{"tokens": [104]}')""", {}, 0, "h\n", "prompt: 1 tokens"),
        ("import sys; print('why', file=sys.stderr); sys.exit(3)", {}, 3, "", "why\n"),
        (GREETING + """print('{"error": "no memory"}')""", {}, 1, "", "lfc: no memory\n"),
        (
            GREETING + "raise SystemExit(4)",
            {},
            1,
            "",
            "lfc: the model's process ended with status 4",
        ),
        ("", {"top_k": -1}, 2, "", "lfc: --top-k is -1"),
    ],
)
def test_the_program_ends_with_the_right_status(server, keys, status, output, messages):
    request = GENERATE | {"model": str(BYTE_MODEL), "prompts": ["a"], "max_tokens": 1} | keys
    request["server"] = [sys.executable, "-c", server]
    command = [sys.executable, ROOT / "tools/python", "generate", json.dumps(request)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (status, output)
    assert done.stderr.startswith(messages) and done.stderr.count("\n") == 1
