"""A reward model, which lfc compiles and serves in a process of its own."""

import json
import subprocess
from pathlib import Path
from typing import Any

from lfc import InputError
from lfc.chat.templates import ChatTemplate
from lfc.data.vocabulary import Vocabulary
from lfc.generate.server import Server, ServerError
from lfc.rewards import RewardError, Scores

STRETCH = 2  # its tokenizer and template may make more tokens of a text than the policy's do


class RewardModel:
    """As in TRL, it reads a chat through its own template, or else the two texts joined."""

    def __init__(self, source: str, seq_length: int, lfc: Path) -> None:
        self.title, self.name = source, Path(source).name
        if not lfc.exists():
            raise InputError(f"the reward model {source} needs the compiler, but {lfc} is missing")
        command = [str(lfc), "reward-model", "--", source, str(STRETCH * seq_length)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        if done.returncode:
            raise InputError(f"the reward model {source} does not compile; see above")
        compiled = json.loads(done.stdout.decode(errors="surrogateescape"))
        self.folder = Path(compiled["model"])
        self.vocabulary = Vocabulary(self.folder)
        self.template: ChatTemplate | None = None
        try:
            self.server = Server(compiled["server"])
        except (SystemExit, ServerError) as error:
            raise InputError(f"the reward model {source} does not load; see above") from error

    def close(self) -> None:
        self.server.close()

    def begin(self, request: dict[str, Any]) -> None:
        self.columns = request["columns"]

    def encode(self, index: int) -> list[int]:
        whole = self.columns["prompts"][index] + self.columns["completions"][index]
        try:
            if not isinstance(whole, str):
                self.template = self.template or ChatTemplate.load(self.folder, None, {})
                whole = self.template.render(whole, None, add_generation_prompt=False)
            ids = self.vocabulary.encode(whole, wrap=False) or [self.vocabulary.prefix]
        except InputError as error:
            raise RewardError(f"cannot read its text: {error}", index) from error
        if len(ids) > self.server.length:
            deed = f"reads up to {self.server.length:,} tokens, but got {len(ids):,}"
            raise RewardError(deed, index)
        return ids

    def finish(self) -> Scores:
        texts = [self.encode(index) for index in range(len(self.columns["prompts"]))]
        values: list[float | None] = []
        for first in range(0, len(texts), self.server.batch):
            try:
                batch = texts[first : first + self.server.batch]
                values += self.server.ask({"reward": batch})["rewards"]
            except ServerError as error:
                raise RewardError(f"failed: {error}", first) from error
        return Scores(values)
