"""The `rewards` command, which answers the runtime a line of JSON at a time.

The first line names the rewards, and is answered with their `names`. Each further one has a step's
completions. An answer may instead be an `error`.
"""

import json
import os
import re
import sys
import zlib
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from lfc import InputError, missing_package, note
from lfc.rewards import Columns, RewardError, Scores
from lfc.rewards.functions import RewardFunction
from lfc.rewards.worker import outlast_stop_signals

SHOWN_CHARACTERS = 2000


def as_name(text: str) -> str:
    """Fit for a metric."""
    return re.sub(r"[^\w./-]", "_", text, flags=re.ASCII)[:64]


def shown(text: str) -> str:
    return repr(text if len(text) <= SHOWN_CHARACTERS else text[:SHOWN_CHARACTERS] + "…")


class Judge:
    def __init__(self, setup: dict[str, Any], stack: ExitStack) -> None:
        from lfc.data.vocabulary import Vocabulary
        from lfc.rewards.models import RewardModel

        self.setup, lfc = setup, Path(setup["lfc"])
        self.vocabulary = Vocabulary(Path(setup["tokenizer"]))
        self.rewards: list[RewardFunction | RewardModel] = []
        self.names: list[str] = []
        for own in setup["rewards"]:
            self.rewards.append(
                RewardFunction(own["source"], own["function"], setup["timeout"], lfc)
                if own["function"]
                else RewardModel(own["source"], setup["seq_length"], lfc)
            )
            stack.enter_context(closing(self.rewards[-1]))
            name = as_name(self.rewards[-1].name)
            self.names.append(f"{name}_{len(self.rewards)}" if name in self.names else name)
        self.has_warned = False

    def columns_of(self, rows: list[dict[str, Any]], texts: list[str]) -> Columns:
        records = [json.loads(row["record"]) for row in rows]
        keys = dict.fromkeys(key for record in records for key in record)
        columns = {key: [record.get(key) for record in records] for key in keys}
        prompts = columns.pop("prompt")
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        ids = [row["completion_ids"] for row in rows]
        return columns | {"prompts": prompts, "completions": completions, "completion_ids": ids}

    def judge(self, step: int, rows: list[dict[str, Any]]) -> dict[str, Any]:
        tokenizer = self.vocabulary.tokenizer
        prompts = tokenizer.decode_batch([row["prompt_ids"] for row in rows], False)
        texts = tokenizer.decode_batch([row["completion_ids"] for row in rows], True)
        request = {
            "columns": self.columns_of(rows, texts),
            "state": {"global_step": step - 1, "max_steps": self.setup["steps"]},
            "seed": zlib.crc32(f"{self.setup['seed']} {step}".encode()),
        }
        for reward in self.rewards:
            reward.begin(request)
        scores: list[Scores] = []
        for reward in self.rewards:
            try:
                scores.append(reward.finish())
            except RewardError as error:
                index = error.completion or 0
                which = f"completion {index + 1} of {len(rows)}"
                if error.completion is None:
                    which = "no one completion alone; the first"
                lines = [
                    f"in step {step}, the reward {reward.title} {error.deed}",
                    error.details,
                    f"That is for {which}: {shown(texts[index])}",
                    f"of the prompt {shown(prompts[index])}",
                ]
                return {"error": "\n".join(filter(None, lines))}

        values = list(zip(*(each.values for each in scores), strict=True))
        if not self.has_warned and any(all(v is None for v in own) for own in values):
            self.has_warned = True
            note(f"in step {step}, every reward gave None for a completion, which teaches nothing")
        extra = {key: own for each in scores for key, own in each.extra.items()}
        return {
            "metrics": {as_name(key): own for each in scores for key, own in each.metrics.items()},
            "rows": [
                {
                    "prompt": prompts[index],
                    "completion": texts[index],
                    "rewards": values[index],
                    "extra": {key: str(own[index]) for key, own in extra.items()},
                }
                for index in range(len(rows))
            ],
        }


def main() -> None:
    outlast_stop_signals()
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints is no answer
    requests = (json.loads(line.decode(errors="surrogateescape")) for line in sys.stdin.buffer)

    def answer(message: dict[str, Any]) -> None:
        answers.write(json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n")
        answers.flush()

    with ExitStack() as stack:
        try:
            judge = Judge(next(requests), stack)
        except ModuleNotFoundError as error:
            return answer({"error": str(missing_package(error, "requirements.txt"))})
        except (InputError, OSError) as error:
            return answer({"error": str(error)})
        answer({"names": judge.names})
        for request in requests:
            answer(judge.judge(request["step"], request["rows"]))
