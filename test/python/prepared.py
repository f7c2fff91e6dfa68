"""Calls the Python package's `prepare` as the `lfc` program does, and reads back what it wrote."""

import json
from itertools import groupby
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from lfc.data.request import Request
from lfc.preparation import prepare
from token_files import read_documents

BYTES = Path(__file__).resolve().parents[2] / "examples/bytes/tokenizer.json"
SPECIAL_TOKENS = ["<s>", "<end>", "<user>", "<assistant>", "<system>", "<tool>", "<call>"]

TEMPLATE = """\
{% if tools %}<system>{{ tools | tojson }}<end>{% endif %}
{% for m in messages %}
<{{ m.role }}>{{ m.content }}
{%- for call in m.tool_calls %}<call>{{ call.function | tojson }}{% endfor %}<end>
{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""


def request(files, model, prefix, **keys):
    given = {
        "key": "data.path",
        "files": [str(file) for file in files],
        "model": str(model),
        "prefix": str(prefix),
        "task": "sft",
        "max_tokens": None if keys.get("task") == "pretrain" else 4097,
        "seq_length": (keys.get("max_tokens") or 4097) - 1,
        "too_long": "error",
        "bad_rows": "error",
        "fields": {},
        "template": None,
        "template_arguments": {},
    }
    return given | keys


def prepare_files(files, model, prefix, **keys):
    prepare(Request.parse(request(files, model, prefix, **keys)))


def chat(*texts):
    """The user and the assistant by turns."""
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


class Workshop:
    """A folder with a model whose tokens are bytes, and whose pad token is its stop token."""

    def __init__(self, folder):
        self.folder = folder
        self.model = folder / "model"
        self.prefix = folder / "cache/tokens"
        self.model.mkdir()
        self.prefix.parent.mkdir()
        self.tokenizer = Tokenizer.from_file(str(BYTES))
        self.add_tokens(*SPECIAL_TOKENS)
        self.settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
        self.configure(eos_token="<end>", pad_token="<end>", chat_template=TEMPLATE)

    def add_tokens(self, *texts, **options):
        self.tokenizer.add_special_tokens([AddedToken(text, **options) for text in texts])
        self.tokenizer.save(str(self.model / "tokenizer.json"))

    def configure(self, **settings):
        self.settings |= settings
        (self.model / "tokenizer_config.json").write_text(json.dumps(self.settings))

    def write(self, name, content):
        """Takes bytes, text, or records for JSONL."""
        content = jsonl(content) if isinstance(content, list) else content
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return self.folder / name

    def prepare(self, content, name="rows.jsonl", **keys):
        prepare_files([self.write(name, content)], self.model, self.prefix, **keys)
        return self

    def report(self):
        return Path(f"{self.prefix}.report.txt").read_text().replace(f"{self.folder}/", "")

    def sequences(self, key):
        return read_documents(f"{self.prefix}_packed_{key}_document")

    def decode(self, ids):
        return self.tokenizer.decode(list(ids), skip_special_tokens=False)

    def samples(self, side=""):
        """Each as text, with what counts between « and ». A → leads to a target that differs."""
        texts = []
        for ids, labels in zip(
            self.sequences(f"{side}input_ids"), self.sequences(f"{side}labels"), strict=True
        ):
            text = ""
            for counts, run in groupby(zip(ids, labels, strict=True), lambda p: p[1] != -100):
                shown = []
                for id_, label in run:
                    arrow = [] if label in (-100, id_) else [*self.tokenizer.encode("→").ids, label]
                    shown += [id_, *arrow]
                text += f"«{self.decode(shown)}»" if counts else self.decode(shown)
            texts.append(text)
        return texts

    def pairs(self):
        return list(zip(self.samples("chosen_"), self.samples("rejected_"), strict=True))
