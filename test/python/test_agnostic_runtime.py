"""The runtime knows no model: what it needs of one is in the artifact."""

import re

from harness import ROOT

TENSORS = r"lm_head|embed_tokens|word_embeddings|\bwte\b|_proj\b|\.experts\.|self_attn|mlp_AR"
CONFIG_KEYS = r"model_type|_token_id|tie_word|hidden_act|vocab_size|(text|vision)_config|ForCausal"
POSITIONS = r"(\b|_)m?rope(\b|_)|rotary"


def test_no_family_or_tensor_is_named_in_the_runtime(project):
    types = re.findall(r"^\| `([a-z]+)", project.run("lfc", "models").stdout, re.MULTILINE)
    families = set(types) - {"model"}
    assert {"gpt", "bloom", "paddleocr", "mamba"} <= families
    pattern = "|".join(
        [TENSORS, CONFIG_KEYS, POSITIONS, *(rf"\b{name}(?-i:(?![a-z]))" for name in families)]
    )
    # The recipe reader's help gives users examples of such names.
    files = [
        p for p in (ROOT / "runtime").rglob("*.*") if "recipe" not in p.relative_to(ROOT).parts
    ]
    assert len(files) > 100
    found = [
        f"{file.relative_to(ROOT)}: {match[0]}"
        for file in files
        for match in re.finditer(pattern, file.read_text(), re.IGNORECASE)
    ]
    assert found == []
