"""Teaches a fresh model to count, and saves it.

lfc compile examples/demo.yaml -o demo.lfc
python count.py demo.lfc runs/count
"""

import sys

import numpy as np

from lfc.trainer import Trainer

artifact, output = sys.argv[1:]
optimizer = {"lr": 0.01, "eps": 1e-8, "warmup_steps": 3}
options = {"init": "random", "steps": 30, "optimizer": optimizer, "output": output}

with Trainer(artifact, options) as trainer:
    sequences, length = trainer.batch_shape
    for step in range(int(trainer.metrics["step"]), 30):
        tokens = step + np.arange(sequences * length).reshape(sequences, length)
        print(f"loss {trainer.step(tokens % 50, (tokens + 1) % 50)['loss']:.4f}")
    print("saved", trainer.save())
