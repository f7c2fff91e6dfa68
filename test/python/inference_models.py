"""Small model folders with tokenizers of each style, and the requests that lfc would send."""

import json

import torch
import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from harness import CONFIGS, ROOT

SPECIAL = ["<s>", "</s>", "<end>"]
STYLES = ["byte-level", "byte-fallback", "metaspace"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
COMMON = {"server": [], "template": None, "template_arguments": {}, "chat": False}
GENERATE = COMMON | {"prompts": [], "prompt_file": None, "system": None, "max_tokens": 12}
GENERATE |= {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "seed": 0, "stop": [], "json": False}
EVAL = COMMON | {"perplexity": [], "tasks": [], "data": None, "task_folder": None, "shots": None}
EVAL |= {"limit": None, "run_code": False, "output": None}


def make_tokenizer(style):
    """byte-level is GPT-2's kind. The others are Llama's two, which put <s> before a text."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=style != "byte-level"))
    alphabet = pre_tokenizers.ByteLevel.alphabet() if style == "byte-level" else []
    if style == "byte-level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
        tokenizer.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    trainer = trainers.BpeTrainer(
        vocab_size=420, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    corpus = [(ROOT / "LICENSE").read_text(), " A B C D" * 300]
    tokenizer.train_from_iterator(corpus, trainer)
    if style == "byte-fallback":
        tokenizer.pre_tokenizer = None
        marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(marks)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    description = json.loads(tokenizer.to_str())
    if style != "byte-level":
        vocabulary = description["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    return Tokenizer.from_str(json.dumps(description))


def make_model(folder, style):
    """A random Llama, with weights large enough that its text depends on the prompt."""
    tokenizer = make_tokenizer(style)
    keys = {"vocab_size": tokenizer.get_vocab_size(), "bos_token_id": 0, "eos_token_id": 1}
    keys |= {"initializer_range": 0.2, "tie_word_embeddings": False}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**CONFIGS["llama"] | keys)
    ).eval()
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    settings |= {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return model, tokenizer
