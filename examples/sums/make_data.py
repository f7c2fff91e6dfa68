#!/usr/bin/env python3
"""Prints 1,000 made-up prompts for grpo.yaml, each with the answer that its reward looks for."""

import json
import random

pairs = [(first, second) for first in range(2, 52) for second in range(2, 22)]
random.Random(0).shuffle(pairs)
for first, second in pairs:
    question = f"What is {first} + {second}?"
    print(json.dumps({"prompt": [{"role": "user", "content": question}], "answer": first + second}))
