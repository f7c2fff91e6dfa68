"""Speaks the model server's protocol with transformers, and fails on a request that breaks it.

As a program: stand_in_server.py MODEL BATCH LENGTH.
"""

import json
import sys

import numpy as np
import torch
import transformers

from lfc.generate.server import Server


class StandIn:
    """`logits(ids)` gives a row of logits for each of the ids."""

    def __init__(self, logits, batch, length):
        self.logits, self.batch, self.length = logits, batch, length
        self.requests = []

    def answer(self, request):
        self.requests.append(request)
        if "start" in request:
            return self.start(request)
        if "next" in request:
            return self.advance(request["next"])
        return self.score(request)

    def start(self, request):
        assert len(request["start"]) == len(request["seeds"]) <= self.batch
        self.sequences = [list(sequence) for sequence in request["start"]]
        self.generators = [np.random.default_rng(seed) for seed in request["seeds"]]
        self.temperature = request["temperature"]
        self.penalty = request["repetition_penalty"]
        return self.advance([True] * len(self.sequences))

    def advance(self, wanted):
        for place, entry in enumerate(wanted):
            if isinstance(entry, dict):
                self.sequences[place] = list(entry["prompt"])
                self.generators[place] = np.random.default_rng(entry["seed"])
        tokens = []
        for sequence, generator, is_wanted in zip(
            self.sequences, self.generators, wanted, strict=True
        ):
            if is_wanted:
                assert 1 <= len(sequence) <= self.length
                logits = self.logits(sequence)[-1].copy()
                logits[sequence] *= np.where(logits[sequence] < 0, self.penalty, 1 / self.penalty)
                noise = self.temperature * generator.gumbel(size=len(logits))
                sequence.append(int((logits + noise).argmax()))
            tokens.append(sequence[-1] if is_wanted else None)
        return {"tokens": tokens}

    def score(self, request):
        assert 1 <= len(request["score"]) <= self.batch
        keys = "log_probabilities", "greedy", "choice_log_probabilities", "likeliest"
        answer = {key: [] for key in keys}
        all_choices = request.get("choices", [None] * len(request["score"]))
        for ids, start, choices in zip(request["score"], request["from"], all_choices, strict=True):
            inputs = ids if choices else ids[:-1]
            assert 1 <= start <= len(inputs) <= self.length
            logits = self.logits(inputs)[start - 1 :].astype(np.float64)
            logits -= logits.max(-1, keepdims=True)
            logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
            scored = list(zip(logits, ids[start:], strict=False))
            answer["log_probabilities"].append([float(row[token]) for row, token in scored])
            answer["greedy"].append(all(row.argmax() == token for row, token in scored))
            answer["choice_log_probabilities"].append(choices and logits[-1, choices].tolist())
            answer["likeliest"].append(choices and int(logits[-1].argmax()))
        return answer


def transformers_logits(model):
    @torch.no_grad()
    def logits(ids):
        return model(torch.tensor([ids])).logits[0].numpy()

    return logits


def scripted_logits(script, vocabulary):
    """`script(ids)` names the token that follows."""

    def logits(ids):
        row = np.zeros((1, vocabulary))
        row[0, script(ids)] = 1
        return row

    return logits


def in_process(stand_in):
    """A class to put in the place of lfc's Server, which spares a test a process with PyTorch."""

    class InProcess(Server):
        def __init__(self, command):
            self.batch, self.length, self.takes_images = stand_in.batch, stand_in.length, False

        def ask(self, request):
            return json.loads(json.dumps(stand_in.answer(json.loads(json.dumps(request)))))

        def close(self):
            pass

    return InProcess


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    server = StandIn(transformers_logits(model), int(sys.argv[2]), int(sys.argv[3]))
    print(json.dumps({"batch": server.batch, "length": server.length, "images": False}), flush=True)
    for line in sys.stdin:
        print(json.dumps(server.answer(json.loads(line))), flush=True)
