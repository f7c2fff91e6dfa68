"""The perplexity of a text, computed as lm-evaluation-harness does for its own texts."""

import math
import re
import sys

from lfc import InputError
from lfc.data.vocabulary import Vocabulary
from lfc.eval.scoring import rolling_spans, score
from lfc.generate.server import Server


def exponential(value: float) -> float | None:
    """None where a float cannot hold it, as for the words of a script that writes no spaces."""
    return math.exp(value) if value < math.log(sys.float_info.max) else None


def measure(
    server: Server, vocabulary: Vocabulary, name: str, text: str
) -> dict[str, float | None]:
    tokens = vocabulary.encode(text)
    if tokens[:1] == [vocabulary.prefix]:  # the first window starts with it anyway
        del tokens[0]
    if not tokens:
        raise InputError(f"the model's tokenizer makes no token of {name}; give another text")
    spans = list(rolling_spans(vocabulary.prefix, tokens, server.length))
    loss = -sum(found.log_probability for found in score(server, spans, name))
    return {
        "tokens": len(tokens),
        "loss": loss / len(tokens),
        "perplexity": exponential(loss / len(tokens)),
        "word_perplexity": exponential(loss / len(re.split(r"\s+", text))),
        "bits_per_byte": loss / len(text.encode()) / math.log(2),
    }


def describe(name: str, found: dict[str, float | None]) -> str:
    return (
        f"{name}: perplexity {found['perplexity'] or math.inf:.4f}, loss {found['loss']:.4f}, "
        f"{found['bits_per_byte']:.4f} bits a byte, {found['tokens']:,} tokens"
    )
