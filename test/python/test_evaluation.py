"""The Python side of `lfc eval`, against the harness's own transformers model."""

import csv
import gzip
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import datasets
import huggingface_hub
import lm_eval
import pyarrow.parquet
import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks._index import TaskIndex

from harness import BYTE_MODEL, ROOT
from inference_models import EVAL, STYLES, TEMPLATE, make_model
from lfc import InputError
from lfc.chat.templates import ChatTemplate
from lfc.data.vocabulary import Vocabulary
from lfc.eval import evaluation
from lfc.eval.harness_data import MMLU_COLUMNS
from lfc.eval.harness_files import read_split
from lfc.eval.harness_model import Model
from lfc.eval.scoring import Span, score
from lfc.generate.server import ServerError
from stand_in_server import StandIn, in_process, scripted_logits, transformers_logits

TEXT = (ROOT / "LICENSE").read_text()[:1500]
QUESTIONS = [
    ['Which is "even",\nof these?', "1.50", "2", "None", "007", "B"],
    ["Which comes first?", "a; b", "4", "TRUE", "", "A"],
    ["哪个是水？", "火", "6", "水", "木", "C"],  # noqa: RUF001
]
# Reading all of the harness's 14,000 definitions would take each test several seconds.
DEFINITIONS = [
    "agieval/aqua-rat.yaml",
    "bbh/zeroshot/navigate.yaml",
    "ceval/*computer_network.yaml",
    "cmmlu/*agronomy.yaml",
    "gsm8k/gsm8k.yaml",
    "humaneval/humaneval.yaml",
    "mmlu/default/*.yaml",
    "ruler/niah_single_1.yaml",
    "super_glue/boolq/default.yaml",
]
OWN_TASK = """
task: own
dataset_path: somebody/sums
test_split: test
output_type: multiple_choice
doc_to_text: "{{text}} ="
doc_to_choice: [one, two]
doc_to_target: label
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
"""


class Session:
    def __init__(self, folder, monkeypatch, style="byte-level"):
        self.folder, self.monkeypatch, self.data = folder, monkeypatch, folder / "data"
        self.data.mkdir()
        self.model, self.tokenizer = make_model(folder / "model", style)
        self.logits = transformers_logits(self.model)

    def write(self, name, records, delimiter=","):
        file = self.data / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(records, str):
            file.write_text(records)
        elif file.suffix == ".csv":
            with file.open("w", newline="", encoding="utf-8-sig") as stream:
                csv.writer(stream, delimiter=delimiter).writerows(records)
        elif file.suffix == ".parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
        else:
            lines = "".join(json.dumps(record) + "\n" for record in records).encode()
            file.write_bytes(gzip.compress(lines) if file.suffix == ".gz" else lines)

    def connect(self, length):
        self.server = StandIn(self.logits, 3, length)
        return in_process(self.server)

    def run(self, *tasks, length=400, **keys):
        self.monkeypatch.setattr(evaluation, "Server", self.connect(length))
        output = self.folder / "new/scores.json"
        request = EVAL | {"model": str(self.folder / "model"), "output": str(output)}
        request |= {"tasks": list(tasks), "data": str(self.data)} if tasks else {}
        evaluation.main(request | keys)
        return json.loads(output.read_text())

    def reference(self, length):
        return HFLM(str(self.folder / "model"), device="cpu", max_length=length)

    def adapter(self, length, template=None):
        return Model(self.connect(length)([]), Vocabulary(self.folder / "model"), template)

    def compare(self, task, splits, length=400, shots=None, chat=False):
        """`splits` has the records as the hub's copy does. Returns lfc's report."""
        report = self.run(task, length=length, shots=shots, chat=chat)
        hub = {name: datasets.Dataset.from_list(records) for name, records in splits.items()}
        self.monkeypatch.setattr(datasets, "load_dataset", lambda **_: hub)
        self.monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
        expected = lm_eval.simple_evaluate(
            self.reference(length), tasks=[task], num_fewshot=shots, apply_chat_template=chat
        )
        assert report["results"] == expected["results"]
        for ours, theirs in zip(report["samples"][task], expected["samples"][task], strict=True):
            assert ours["prompt_hash"] == theirs["prompt_hash"]
            for [answer], [wanted] in zip(ours["resps"], theirs["resps"], strict=True):
                assert answer == (
                    wanted if isinstance(wanted, str) else pytest.approx(list(wanted), abs=1e-4)
                )
        return report


@pytest.fixture(autouse=True)
def offline_with_few_definitions(monkeypatch, tmp_path):
    own, every_file = Path(lm_eval.__file__).parent / "tasks", TaskIndex._iter_yaml_files
    few = [file for pattern in DEFINITIONS for file in sorted(own.glob(pattern))]
    files = staticmethod(lambda root: few if root == own else every_file(root))
    monkeypatch.setattr(TaskIndex, "_iter_yaml_files", files)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("evaluate.config.HF_EVALUATE_OFFLINE", True)
    for name in "HF_MODULES_CACHE", "HF_METRICS_CACHE":
        monkeypatch.setattr(f"evaluate.config.{name}", tmp_path / name)
    monkeypatch.setattr("nltk.download", lambda name: None)
    monkeypatch.setenv("HF_ALLOW_CODE_EVAL", "0")


@pytest.fixture
def session(tmp_path, monkeypatch):
    return Session(tmp_path, monkeypatch)


def requests(kind, arguments):
    return [Instance(kind, {}, each, 0, ("task", 0, 1)) for each in arguments]


@pytest.mark.parametrize("style", STYLES)
def test_each_kind_of_request_gets_the_answer_of_the_harness(tmp_path, monkeypatch, style):
    session = Session(tmp_path, monkeypatch, style)
    ours, theirs = session.adapter(24), session.reference(24)
    contexts = ["", "The Work ", "<s>The Work", "</s>The", TEXT]
    pairs = [(c, answer) for c in contexts for answer in (" A", " B", " of the License", " 中文")]
    # The likeliest token, too, both on its own and among other choices.
    for context in "The Work", "a", "of", "the", "You", "any":
        ids = ours.tok_encode(context)
        word = ours.vocabulary.decode([*ids, int(session.logits(ids)[-1].argmax())])[len(context) :]
        pairs += [(context, word)] * (len(ours.tok_encode(context + word)) > len(ids))
    found = ours.loglikelihood(requests("loglikelihood", pairs))
    expected = theirs.loglikelihood(requests("loglikelihood", pairs))
    assert [s for s, _ in found] == pytest.approx([s for s, _ in expected], abs=1e-4)
    assert [greedy for _, greedy in found] == [greedy for _, greedy in expected]
    assert any(greedy for _, greedy in found)

    texts = requests("loglikelihood_rolling", [(TEXT[:n],) for n in (0, 60, 200, 700)])
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts))

    settings = [{"until": until, "max_gen_toks": 10} for until in ([], ["e", "<end>"])]
    prompts = requests("generate_until", [(c, each) for c in contexts[1:] for each in settings])
    texts = ours.generate_until(prompts)
    assert texts == theirs.generate_until(prompts)
    assert texts[0::2] != texts[1::2]


def test_sequences_with_one_context_share_a_pass_or_a_slot(session):
    contexts = [[7, first, 9] for first in (4, 3, 5)]
    spans = [Span([*c, *end], 3) for end in ([1], [2], [8, 8], [9, 9]) for c in contexts]
    scores = score(session.connect(8)([]), spans)
    sent = session.server.requests
    assert [[sequence[1] for sequence in request["score"]] for request in sent] == [[3, 4, 5]] * 3
    assert sent[0]["choices"] == [[1, 2]] * 3
    for span, found in zip(spans, scores, strict=True):
        assert found == pytest.approx(score(session.connect(8)([]), [span])[0])


def test_only_the_likeliest_of_merged_choices_is_greedy(session):
    first = int(session.logits([7])[-1].argmax())
    spans = []
    for middle in first, first + 1:
        last = int(session.logits([7, middle])[-1].argmax())
        spans += [Span([7, middle, last], 1), Span([7, middle, last + 1], 1)]
    assert [s.greedy for s in score(session.connect(8)([]), spans)] == [True, False, False, False]


def test_a_score_that_is_not_a_number_is_a_failure(session):
    logits = session.logits
    session.logits = lambda ids: logits(ids) * math.nan
    with pytest.raises(ServerError, match="not finite"):
        score(session.connect(8)([]), [Span([1, 2], 1)])


@pytest.mark.parametrize(
    "source",
    [
        TEMPLATE,
        TEMPLATE.replace("m.content", "m.content | trim"),
        "{{ raise_exception('no') if messages[0].role == 'system' }}" + TEMPLATE,
    ],
)
@pytest.mark.parametrize("begun", [[], [{"role": "assistant", "content": "It is "}]])
def test_chats_are_rendered_as_the_harness_does(session, source, begun):
    (file := session.folder / "model/chat_template.jinja").write_text(source)
    ours = session.adapter(24, ChatTemplate.load(file.parent, None, {}))
    turns = [{"role": "system", "content": "Add."}, {"role": "user", "content": "1+1"}, *begun]
    expected = session.reference(24).apply_chat_template(turns, not begun)
    assert ours.apply_chat_template(turns, not begun) == expected


def test_perplexity_is_that_of_the_harness(session, capsys):
    (file := session.folder / "text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    found = session.run(perplexity=[str(file)], length=50)["perplexity"][str(file)]
    [total] = session.reference(50).loglikelihood_rolling(
        requests("loglikelihood_rolling", [(TEXT,)])
    )
    count = len(session.tokenizer.encode(TEXT).ids)
    assert found["perplexity"] == pytest.approx(math.exp(-total / count))
    assert found["bits_per_byte"] == pytest.approx(-total / len(TEXT.encode()) / math.log(2))
    assert f"perplexity {found['perplexity']:.4f}" in capsys.readouterr().out


def test_a_text_is_scored_after_one_begin_token_and_a_chat_as_it_was_trained(tmp_path, monkeypatch):
    session = Session(tmp_path, monkeypatch, "metaspace")
    (file := session.folder / "text.txt").write_text("The Work")
    ids = session.tokenizer.encode("The Work").ids
    assert session.run(perplexity=[str(file)])["perplexity"][str(file)]["tokens"] == len(ids) - 1
    assert session.server.requests[0]["score"] == [ids]
    template = ChatTemplate.load(session.folder / "model", None, {})
    assert session.adapter(24, template).tok_encode("The Work") == ids[1:]


def hub_mmlu(records):
    return [{"question": r[0], "choices": r[1:5], "answer": "ABCD".index(r[5])} for r in records]


@pytest.mark.parametrize(("chat", "length", "delimiter"), [(False, 100, ","), (True, 400, ";")])
def test_mmlu(session, capsys, chat, length, delimiter):
    examples = [[f"Is it {n}?", "yes", "no", "both", "neither", "D"] for n in range(3)]
    session.write("mmlu/test/anatomy_test.csv", QUESTIONS, delimiter)
    session.write("mmlu/dev/anatomy_dev.csv", examples, delimiter)
    splits = {"test": hub_mmlu(QUESTIONS), "dev": hub_mmlu(examples)}
    session.compare("mmlu_anatomy", splits, length, shots=2, chat=chat)
    assert ("12 requests lost their start" in capsys.readouterr().err) == (length == 100)


def test_a_group_runs_the_subjects_that_are_there(session, capsys):
    session.write("mmlu/test/anatomy_test.csv", QUESTIONS)
    session.write("mmlu/virology/test-00000-of-00001.parquet", hub_mmlu(QUESTIONS[:1]))
    report = session.run("mmlu", limit=2)
    assert set(report["groups"]) == {"mmlu", "mmlu_stem", "mmlu_other"}
    assert report["results"]["mmlu"]["sample_len"] == 3
    assert len(report["missing"]) == 55
    printed = capsys.readouterr()
    assert "55 tasks are left out" in printed.err and "mmlu_astronomy" in printed.err
    assert printed.out.startswith("|") and "virology" in printed.out


@pytest.mark.parametrize(
    ("task", "file", "header", "split"),
    [
        (
            "ceval-valid_computer_network",
            "ceval/val/computer_network_val.csv",
            "id question A B C D answer",
            "val",
        ),
        ("cmmlu_agronomy", "cmmlu/test/agronomy.csv", " Question A B C D Answer", "test"),
    ],
)
def test_chinese_exams(session, task, file, header, split):
    names, records = header.split(" "), [[n, *record] for n, record in enumerate(QUESTIONS)]
    session.write(file, [names, *records])
    hub = [dict(zip(names[1:], record, strict=True)) for record in QUESTIONS]
    session.compare(task, {split: hub, "dev": hub})


def test_boolq_in_its_first_release(session):
    records = [{"passage": TEXT[n : n + 90], "question": "is it"} for n in (0, 200, 400)]
    session.write(
        "boolq/dev.jsonl", [record | {"answer": n > 0} for n, record in enumerate(records)]
    )
    hub = [record | {"label": int(n > 0)} for n, record in enumerate(records)]
    session.compare("boolq", {"validation": hub, "train": hub})


def test_gsm8k_with_drawn_examples(session):
    records = [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(9)]
    session.write("gsm8k/train.jsonl", records[1:])
    session.write("gsm8k/test.jsonl.gz", records[:1])
    session.compare("gsm8k", {"train": records[1:], "test": records[:1]})


def test_bbh_and_agieval(session):
    session.write("bbh/navigate.json", json.dumps({"examples": [{"input": "Go", "target": "No"}]}))
    record = {"query": "1+1? Answer:", "choices": ["(A)2", "(B)3"], "gold": [0]}
    session.write("agieval-aqua-rat/data/test-00000-of-00001.parquet", [record])
    session.logits, logits = scripted_logits(lambda ids: 1, 420), session.logits
    assert (
        session.run("bbh_zeroshot_navigate")["n-samples"]["bbh_zeroshot_navigate"]["effective"] == 1
    )
    session.logits = logits
    session.compare("agieval_aqua_rat", {"test": [record]})


def test_the_users_own_task(session):
    session.write("tasks/own.yaml", OWN_TASK)
    session.write("sums/test.csv", [["text", "label"], ["1", 0], ["1", 1]])
    report = session.run("own", task_folder=str(session.data / "tasks"))
    assert report["results"]["own"]["acc,none"] == 0.5


METRIC = """
import datasets
import evaluate

class CodeEval(evaluate.Metric):
    def _info(self):
        text = datasets.Value("string")
        features = datasets.Features(predictions=datasets.Sequence(text), references=text)
        return evaluate.MetricInfo("", "", features)

    def _compute(self, predictions, references, k):
        return {"pass@1": float(predictions[0][0] == "def f(): return A")}, None
"""


def test_code_runs_only_on_request(session):
    record = {"prompt": "def f(): return", "test": "def check(f): f()", "entry_point": "f"}
    session.write("humaneval/HumanEval.jsonl", [record])
    with pytest.raises(InputError, match=r"humaneval runs code.* --run-code"):
        session.run("humaneval")
    with pytest.raises(InputError, match=r"copy the folder metrics/code_eval"):
        session.run("humaneval", run_code=True)
    session.write("metrics/code_eval/code_eval.py", METRIC)
    with pytest.raises(InputError, match=r"up to 1,024 tokens, and --length is 400"):
        session.run("humaneval", run_code=True)
    [answer] = session.tokenizer.encode(" A").ids
    session.logits = scripted_logits(lambda ids: 1 if ids[-1] == answer else answer, 420)
    report = session.run("humaneval", run_code=True, length=1100)
    assert report["results"]["humaneval"]["pass@1,create_test"] == 1


def test_a_haystack_fills_the_length_and_runs_no_code_of_the_model(session, monkeypatch):
    # The task would pair every adjective with every noun, which takes seconds.
    words = SimpleNamespace(_categories={"nouns": ["cat"], "adjectives": ["red"], "verbs": []})
    monkeypatch.setattr("wonderwords.RandomWord", lambda: words)
    file, witness = session.folder / "model/tokenizer_config.json", session.folder / "ran"
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    file.write_text(json.dumps(json.loads(file.read_text()) | own))
    (file.parent / "own.py").write_text(f"open({str(witness)!r}, 'w')")
    session.logits = scripted_logits(lambda ids: 1, 420)
    report = session.run("niah_single_1", length=900, limit=2)
    assert not witness.exists()
    assert report["results"]["niah_single_1"]["900,none"] == 0
    assert "4096,none" not in report["results"]["niah_single_1"]
    assert all(450 < len(sequence) <= 900 - 128 for sequence in session.server.requests[0]["start"])


MMLU = "mmlu/test/anatomy_test.csv"
SUM = {"question": "1 + 1?", "answer": "#### 2"}


@pytest.mark.parametrize(
    ("task", "files", "keys", "message"),
    [
        ("mmlu_anatomi", {}, {}, "does not know; try mmlu_anatomy"),
        ("mmlu", {}, {}, "mmlu has no data: there is no `test` split in .*mmlu"),
        ("boolq", {"boolq/train.jsonl": [{}]}, {}, "no `validation` split"),
        ("mmlu", {MMLU: [*QUESTIONS[:1], ["a", "b"]]}, {}, "anatomy_test.csv:3: .* 2 fields"),
        ("mmlu", {MMLU: [[*"qabcd", "E"]]}, {}, "anatomy_test.csv:1: the answer is 'E'"),
        ("mmlu", {MMLU: []}, {}, "has no records"),
        ("mmlu", {MMLU: QUESTIONS}, {"shots": 1}, "no `dev` split"),
        (
            "gsm8k",
            {"gsm8k/test.jsonl": [SUM, {"question": "?"}]},
            {"shots": 0},
            "jsonl:2: .* `answer`",
        ),
        (
            "gsm8k",
            {"gsm8k/test.jsonl": json.dumps(SUM) + '\n{"a"'},
            {"shots": 0},
            "jsonl:2: not valid JSON",
        ),
        ("gsm8k", {"gsm8k/test.parquet": "text"}, {"shots": 0}, "test.parquet cannot be read"),
        (
            "gsm8k",
            {"gsm8k/test.jsonl": [SUM], "gsm8k/train.jsonl": [SUM]},
            {},
            "5 examples, but has 1",
        ),
        ("own", {"own.yaml": "task: [own"}, {"task_folder": "data"}, "own.yaml is not a task"),
        (
            "own",
            {"own.yaml": OWN_TASK, "sums/test.jsonl": [SUM]},
            {"task_folder": "data"},
            "'text' is undefined",
        ),
        ("mmlu", {}, {"data": None}, "cannot be downloaded, give --data"),
        ("mmlu", {}, {"data": "absent"}, "--data is absent"),
        ("mmlu", {}, {"limit": 0}, "--limit is 0"),
        ("mmlu", {}, {"output": "data"}, "--output is data"),
        ("mmlu", {}, {"template": "a.jinja"}, "--template .* add --chat"),
        (None, {}, {}, "nothing to score"),
        (None, {}, {"perplexity": ["absent.txt"]}, "--perplexity is absent.txt"),
        (None, {"a.txt": ""}, {"perplexity": ["data/a.txt"]}, "is empty"),
        (None, {}, {"perplexity": ["a.txt"], "shots": 0}, "--shots applies only to tasks"),
    ],
)
def test_bad_input_is_refused(session, monkeypatch, task, files, keys, message):
    monkeypatch.chdir(session.folder)
    for name, records in files.items():
        session.write(name, records)
    with pytest.raises(InputError, match=message):
        session.run(*[task] * bool(task), **keys)
    assert not (session.folder / "new").exists()


def test_a_way_of_generating_that_lfc_lacks_is_refused(session):
    beams = requests("generate_until", [("a", {"max_gen_toks": 2, "num_beams": 4})])
    with pytest.raises(InputError, match="sets num_beams to 4"):
        session.adapter(24).generate_until(beams)


def test_the_models_generation_config_lies_under_the_tasks_settings(session):
    file = session.folder / "model/generation_config.json"
    file.write_text(json.dumps({"repetition_penalty": 3.0, "min_p": 0.1}))
    own = {"until": [], "max_gen_toks": 16}
    prompts = requests("generate_until", [(TEXT, own), (TEXT, own | {"repetition_penalty": 1.0})])
    penalised, plain = session.adapter(200).generate_until(prompts)
    assert [penalised, plain] == session.reference(200).generate_until(prompts)
    assert penalised != plain

    file.write_text(json.dumps({"no_repeat_ngram_size": 3}))
    with pytest.raises(InputError, match=r"generation_config\.json sets no_repeat_ngram_size to 3"):
        session.adapter(200).generate_until(prompts)


@pytest.mark.parametrize(("delimiter", "question"), [(",", "If a; then?"), (";", "If a, then?")])
def test_punctuation_in_every_record_is_no_delimiter(session, delimiter, question):
    session.write(MMLU, [[question, *"wxyzA"]] * 3, delimiter)
    records = read_split(session.data / MMLU, MMLU_COLUMNS)
    assert [list(record.fields.values()) for record in records] == [[question, *"wxyzA"]] * 3


def test_only_tasks_need_the_extra(tmp_path):
    hide = "import sys; sys.modules.update(lm_eval=None, torch=None, datasets=None)"
    (tmp_path / "sitecustomize.py").write_text(hide)
    (tmp_path / "a.txt").write_text("a")
    server = """print('{"batch": 1, "length": 8, "images": false}', flush=True); input(); """
    server += """print('{"log_probabilities": [[-2]], "greedy": [false]}')"""

    def run(**keys):
        request = EVAL | {"model": str(BYTE_MODEL), "server": [sys.executable, "-c", server]} | keys
        command = [sys.executable, ROOT / "tools/python", "eval", json.dumps(request)]
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    assert run(perplexity=["a.txt"]).stdout.startswith("a.txt: perplexity 7.3891")
    refused = run(tasks=["mmlu"])
    assert refused.returncode == 2
    assert f"pip install -r {ROOT}/tools/python/requirements-eval.txt" in refused.stderr
