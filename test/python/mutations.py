"""Slips that a user might make in a printed graph."""

import random
import re

# Any match of a pattern may take the place of another, or one of these may.
KINDS = {
    r"%\w+": [],
    r"(?<=\s)(?:graph|arith|math)\.[a-z_]+(?= )": [
        *("math.tan", "math.erf", "math.powf", "math.absf", "arith.remf", "arith.maximumf"),
        *("graph.copy", "graph.detach", "graph.prefix_sum", "graph.unknown"),
    ],
    r"tensor<[^>]*>": ["tensor<?x8xf32>", "tensor<*xf32>", "tensor<0xf32>", "f32", "memref<4xf32>"],
    r"(?<=[\[< x])\d+(?=[\], x])": ["0", "-1", "3", "4096", "99999999999"],
    r'"[^"\n]*"': ['""', '"unknown"', '"experts"', "3"],
    r"@[\w.]+": ["@unknown"],
    r"\b[fi]32\b": ["bf16", "f64", "i64", "i1"],
    r" \{[^{}\n]*\}": ["", " {unknown}", " {transpose_lhs}"],
    r"\[[^\[\]\n]*\]": ["[]"],
    r"(?<=[<,] )\w+ = [^,>\n]*|(?<=<)\w+ = [^,>\n]*": [],
    r"(?m)^ .*\n": [""],
}


def mutate(graph, seed):
    """Changes one place, or every place with the same text, as a search and replace would."""
    draw = random.Random(seed)
    before, body, after = re.split(r"(?ms)(^module .*^\})", graph)  # locations lie around it
    pattern, strangers = draw.choice(list(KINDS.items()))
    matches = list(re.finditer(pattern, body))
    place = draw.choice(matches)
    new = draw.choice(strangers) if strangers and draw.random() < 0.5 else draw.choice(matches)[0]
    if draw.random() < 0.3:
        body = body.replace(place[0], new)
    else:
        body = body[: place.start()] + new + body[place.end() :]
    return before + body + after
