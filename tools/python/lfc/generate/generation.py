"""`lfc generate`: continues prompts, or holds a conversation."""

import itertools
import json
import math
import sys
from pathlib import Path

from lfc import InputError, note
from lfc.chat import Message
from lfc.chat.stopping import end_of_turn
from lfc.data.vocabulary import Vocabulary
from lfc.generate import Request
from lfc.generate.completion import Completer, Completion, Limits, seed_of
from lfc.generate.prompts import (
    Encoded,
    Encoder,
    Prompt,
    decode_input,
    make_prompt,
    read_prompts,
    refuse_chat_settings,
)
from lfc.generate.server import Sampling, Server


def check_settings(request: Request) -> None:
    rules = {
        "max_tokens": (request["max_tokens"] >= 1, "at least 1"),
        "temperature": (0 <= request["temperature"] < math.inf, "0, which is greedy, or above"),
        "top_k": (request["top_k"] >= 0, "0, which keeps every token, or above"),
        "top_p": (0 < request["top_p"] <= 1, "above 0 and at most 1"),
    }
    for key, (holds, needed) in rules.items():
        if not holds:
            raise InputError(f"--{key.replace('_', '-')} is {request[key]}; make it {needed}")
    if request["temperature"] == 0:
        for key, neutral in ("top_k", 0), ("top_p", 1):
            if request[key] != neutral:
                raise InputError(
                    f"--{key.replace('_', '-')} is {request[key]}, but --temperature is 0, which "
                    "always takes the likeliest token; set a temperature, such as 1"
                )
    if "" in request["stop"]:
        raise InputError("--stop is empty, which would stop at once; give the text to stop at")


def show(text: str) -> None:
    print(text, end="", flush=True)


class Generator:
    def __init__(self, request: Request, encoder: Encoder, server: Server) -> None:
        self.request, self.encoder, self.server = request, encoder, server
        self.sampling = Sampling(request["temperature"], request["top_k"], request["top_p"])
        self.completer = Completer(server)
        self.limits: dict[bool, Limits] = {}

    def sequence(self, number: int, prompt: Prompt, encoded: Encoded) -> Completion:
        ids, images = encoded.ids, b"".join(image.stored for image in encoded.images)
        if len(ids) > self.server.length:
            raise InputError(
                f"{prompt.place}: the prompt has {len(ids):,} tokens, but --length is "
                f"{self.server.length:,}; raise --length, or shorten the prompt"
            )
        chat, vocabulary = self.encoder.is_chat(prompt), self.encoder.vocabulary
        if chat not in self.limits:
            closers = end_of_turn(self.encoder.template, vocabulary) if chat else []
            stops = self.request["stop"] + closers
            self.limits[chat] = Limits.of(vocabulary, self.request["max_tokens"], stops)
        seed = seed_of(self.request["seed"], number)
        return Completion(vocabulary, ids, self.limits[chat], seed, not chat, images)

    def report(self, prompt: Prompt, sequence: Completion, streamed: bool) -> None:
        if self.request["json"]:
            fields = {"text": sequence.text, "ids": sequence.ids, "stop": sequence.reason}
            show(json.dumps(fields | {"prompt_tokens": len(sequence.prompt)}, ensure_ascii=False))
        elif not streamed:
            show(sequence.text)
        show("\n")
        if sequence.reason == "length":
            note(
                f"{prompt.place}: the text was cut where it filled --length, which is "
                f"{self.server.length:,} tokens"
            )

    def complete_one(self, prompt: Prompt, sequence: Completion) -> None:
        stream = None if self.request["json"] else show
        for ended in self.completer.run([sequence], self.sampling, stream):
            self.report(prompt, ended, streamed=True)

    def complete_all(self, prompts: list[tuple[Prompt, Encoded]]) -> None:
        sequences = [(each, self.sequence(n, each, own)) for n, (each, own) in enumerate(prompts)]
        if len(sequences) == 1:
            self.complete_one(*sequences[0])
            return
        ended = self.completer.run([sequence for _, sequence in sequences], self.sampling)
        for number, sequence in enumerate(ended):
            if number and not self.request["json"]:
                show("\n")
            self.report(sequences[number][0], sequence, streamed=False)

    def fit(self, place: str, history: list[Message]) -> Encoded:
        """Forgets the oldest exchanges until the reply has room, or at least half of `--length`."""
        length = self.server.length
        room = length + 1 - min(self.request["max_tokens"], length // 2 + 1)
        turns = len(history)
        while True:
            encoded = self.encoder.encode(make_prompt(self.request, place, {"messages": history}))
            if len(encoded.ids) <= room or len(history) == 1:
                break
            del history[:2]
        if len(history) < turns:
            note(
                f"the oldest {turns - len(history)} turns are forgotten, to fit --length, which is "
                f"{length:,} tokens"
            )
        return encoded

    def converse(self) -> None:
        history: list[Message] = []
        for number in itertools.count():
            if sys.stdin.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            if not (line := sys.stdin.buffer.readline()):
                return
            if (text := decode_input(line)).strip():
                history.append({"role": "user", "content": text})
                prompt = Prompt(f"standard input:{number + 1}", history)
                sequence = self.sequence(number, prompt, self.fit(prompt.place, history))
                self.complete_one(prompt, sequence)
                history.append({"role": "assistant", "content": sequence.text})


def main(request: Request) -> None:
    check_settings(request)
    encoder = Encoder(request, Vocabulary(Path(request["model"])))
    conversation = request["chat"] and not request["prompts"] and request["prompt_file"] is None
    if conversation:
        encoder.encode(Prompt("--chat", "?"))  # a template's fault shows before the model loads
    else:
        prompts = [(prompt, encoder.encode(prompt)) for prompt in read_prompts(request)]
        if not any(encoder.is_chat(prompt) for prompt, _ in prompts):
            refuse_chat_settings(request)
    with Server(request["server"]) as server:
        generator = Generator(request, encoder, server)
        if conversation:
            generator.converse()
        else:
            generator.complete_all(prompts)
    rates = generator.completer
    print(f"prompt: {rates.prompt_rate}; decode: {rates.decode_rate}", file=sys.stderr)
