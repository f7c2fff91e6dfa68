"""Plain text, chats and evaluation get transformers' ids, with no begin or end token twice."""

import json

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from inference_models import make_tokenizer
from lfc import InputError
from lfc.data.vocabulary import Vocabulary
from prepared import chat
from token_files import read_documents

TEXT = " The<s>Work<late> of\n\n12 e\u0301<end> a"
SOURCE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"


def use(workshop, tokenizer, **settings):
    tokenizer.save(str(workshop.model / "tokenizer.json"))
    workshop.settings = {"chat_template": SOURCE, "bos_token": "<s>", "eos_token": "</s>"}
    workshop.configure(**settings)


def assert_ids_are_served(workshop, text=TEXT):
    served = transformers.AutoTokenizer.from_pretrained(workshop.model)
    workshop.prepare([{"messages": chat(text, text)}])
    expected = served.apply_chat_template(chat(text, text), return_dict=False)
    assert workshop.sequences("input_ids") == [expected]
    workshop.prepare([{"text": text}], task="pretrain")
    assert read_documents(workshop.prefix) == [served.encode(text)]
    assert Vocabulary(workshop.model).encode(text) == served.encode(text)


@pytest.mark.parametrize(
    ("style", "settings"),
    [
        ("byte-fallback", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("byte-fallback", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("byte-fallback", {"tokenizer_class": "GemmaTokenizer"}),
        ("metaspace", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("byte-level", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("byte-level", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        ("byte-level", {"tokenizer_class": "GPTNeoXTokenizer", "add_bos_token": True}),
    ],
)
def test_the_class_has_the_effect_that_it_has_in_transformers(workshop, style, settings):
    use(workshop, make_tokenizer(style), **settings)
    assert_ids_are_served(workshop)


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "PreTrainedTokenizerFast"])
def test_digits_are_split_off_only_where_transformers_does_it(workshop, kind):
    vocabulary = ["</s>", "q", "1", "Ċ", "ĊĊ"]
    tokenizer = Tokenizer(models.BPE({t: n for n, t in enumerate(vocabulary)}, [("Ċ", "Ċ")]))
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    use(workshop, tokenizer, tokenizer_class=kind)
    assert_ids_are_served(workshop, "q\n\n1")


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("added_tokens.json", {"<late>": 420}),
        ("special_tokens_map.json", {"additional_special_tokens": ["<late>"]}),
        ("special_tokens_map.json", {"pad_token": "<late>"}),
        (None, {"additional_special_tokens": ["<late>"]}),
        (None, {"added_tokens_decoder": {"420": {"content": "<late>", "rstrip": True}}}),
    ],
)
def test_added_tokens_are_found_wherever_they_are_declared(workshop, file, content):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | ({} if file else content)
    use(workshop, make_tokenizer("byte-level"), **settings)
    if file:
        workshop.write(f"model/{file}", json.dumps(content))
    assert_ids_are_served(workshop)
    assert Vocabulary(workshop.model).encode("<late>") == [420]


def test_a_class_of_another_kind_does_not_drop_the_spaces_of_a_byte_level_file(workshop):
    use(workshop, tokenizer := make_tokenizer("byte-level"), tokenizer_class="LlamaTokenizerFast")
    assert Vocabulary(workshop.model).encode("the Work") == tokenizer.encode("the Work").ids


def test_settings_that_cannot_be_loaded_are_named(workshop):
    workshop.configure(added_tokens_decoder={"x": 1})
    with pytest.raises(InputError, match=r"with the tokenizer_config\.json .*beside it"):
        Vocabulary(workshop.model)


@pytest.mark.parametrize("wrapped", ["<s> $A", "<s> $A <end>"])
def test_no_begin_or_end_token_is_doubled(workshop, wrapped):
    specials = [(token, workshop.tokenizer.token_to_id(token)) for token in ("<s>", "<end>")]
    workshop.tokenizer.post_processor = processors.TemplateProcessing(wrapped, None, specials)
    workshop.add_tokens()
    texts = ["a", "<s>b", "c<end>", "<s>d<end>\n", "<s>e<end>"]
    workshop.prepare([{"text": text} for text in texts], task="pretrain")
    expected = ["<s>a<end>", "<s>b<end>", "<s>c<end>", "<s>d<end>\n", "<s>e<end>"]
    assert [workshop.decode(ids) for ids in read_documents(workshop.prefix)] == expected
    vocabulary = Vocabulary(workshop.model)
    assert [workshop.decode(vocabulary.encode(text)) for text in texts[2:]] == expected[2:]

    workshop.configure(chat_template=None)
    records = [{"prompt": "q", "completion": "a"}, {"prompt": "<s>q", "completion": "a<end>"}]
    assert workshop.prepare(records).samples() == ["<s>q«a<end>»"] * 2


def test_a_document_that_begins_with_the_separator_gets_no_second(workshop):
    workshop.prepare([{"text": "a"}, {"text": "<end>b"}], task="pretrain")
    assert [workshop.decode(ids) for ids in read_documents(workshop.prefix)] == ["a", "<end>b"]
