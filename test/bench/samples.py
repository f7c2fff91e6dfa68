#!/usr/bin/env python3
"""Writes token files for task=sft, with lengths as uneven as those of real instruction data.

    samples.py tokens/chats --count 512 --longest 2048 --vocabulary 49152

Lengths are log-normal, with a median of an eighth of the longest. The first 10% to 70% of a sample
is its prompt, which does not count. The tokens are uniform, as their values cost nothing.
"""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tools/python"))
from lfc.data import token_files


def write_samples(prefix: Path, count: int, longest: int, vocabulary: int, seed: int) -> None:
    random = np.random.default_rng(seed)
    lengths = np.clip(random.lognormal(np.log(longest / 8), 0.9, count), 2, longest).astype(int)
    ids = [random.integers(vocabulary, size=length) for length in lengths]
    labels = [sample.copy() for sample in ids]
    for sample in labels:
        sample[: int(len(sample) * random.uniform(0.1, 0.7))] = token_files.NOT_COUNTED

    prefix.parent.mkdir(parents=True, exist_ok=True)
    prefixes = token_files.prefixes_by_key(prefix, "sft")
    with ExitStack() as stack:
        writers = []
        for key, documents in [("input_ids", ids), ("labels", labels)]:
            writers.append(stack.enter_context(token_files.TokenWriter(prefixes[key], "<i4")))
            writers[-1].add_documents(documents)
        token_files.publish(writers)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("prefix", type=Path)
    for name in ["--count", "--longest", "--vocabulary"]:
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    write_samples(args.prefix, args.count, args.longest, args.vocabulary, args.seed)


if __name__ == "__main__":
    main()
