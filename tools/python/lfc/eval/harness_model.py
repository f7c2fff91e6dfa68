"""lfc as a model of lm-evaluation-harness.

Tokens, truncation, windows and stops follow the harness's transformers model, so scores are equal.
"""

import json
from collections import Counter, defaultdict
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from tqdm import tqdm

from lfc import InputError
from lfc.chat.templates import ChatTemplate, TemplateRefusal
from lfc.data.vocabulary import Vocabulary
from lfc.eval.scoring import Span, rolling_spans, score
from lfc.generate.completion import Completer, Completion, Limits, seed_of
from lfc.generate.server import Sampling, Server

OPEN_END = "lfc continues from here "
# Settings of transformers' `generate` that lfc lacks, with the values at which they do nothing.
NEUTRAL = dict.fromkeys(["num_beams", "typical_p"], 1) | dict.fromkeys(
    ["no_repeat_ngram_size", "min_length", "min_new_tokens", "min_p"], 0
)
ONLY_IN_SAMPLING = ("min_p", "typical_p")


class Model(TemplateLM):
    tokenizer_name = "lfc"

    def __init__(
        self, server: Server, vocabulary: Vocabulary, template: ChatTemplate | None
    ) -> None:
        super().__init__()
        self.server, self.vocabulary, self.template = server, vocabulary, template
        self.concessions: Counter[str] = Counter()  # what was done to how many requests

    @property
    def eot_token_id(self) -> int | None:
        return self.vocabulary.eos

    @property
    def prefix_token_id(self) -> int:
        return self.vocabulary.prefix

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = self.template is None
        return self.vocabulary.encode(string, wrap=add_special_tokens)

    def render(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
        assert self.template
        if add_generation_prompt:
            return self.template.render(messages, add_generation_prompt=True)
        # The task has begun the reply, so the text is cut before the turn closes.
        last = messages[-1] | {"content": messages[-1]["content"] + OPEN_END}
        rendered = self.template.render([*messages[:-1], last])
        text, mark, after = rendered.rpartition(OPEN_END.strip())
        if not mark:
            raise InputError(
                "the chat template leaves out the start of a reply, which the task gives; drop "
                "--chat, or give another --template"
            )
        return text if after.startswith(" ") else text.rstrip()

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        try:
            return self.render(chat_history, add_generation_prompt)
        except TemplateRefusal:
            others = [message for message in chat_history if message["role"] != "system"]
            text = self.render(others, add_generation_prompt)
            self.concessions["lost their system message, which the chat template refuses"] += 1
            return text

    def keep_last(self, context: list[int], continuation: list[int], count: int) -> list[int]:
        ids = (context or [self.prefix_token_id]) + continuation
        if len(ids) > count:
            self.concessions[f"lost their start to fit --length {self.server.length}"] += 1
        return ids[-count:]

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **_: object
    ) -> list[tuple[float, bool]]:
        spans = []
        for (_context, answer), context, continuation in requests:
            if len(continuation) > self.server.length:
                raise InputError(
                    f"the answer {answer!r:.60} has {len(continuation):,} tokens, but --length is "
                    f"{self.server.length:,}; raise --length"
                )
            if not continuation:
                raise InputError(
                    f"the answer {answer!r:.60} adds no token to its question, so it cannot be "
                    "scored; check the task's choices and its target_delimiter"
                )
            ids = self.keep_last(context, continuation, self.server.length + 1)
            spans.append(Span(ids, len(ids) - len(continuation)))
        return [(total, greedy) for total, greedy in score(self.server, spans)]

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return list(super().loglikelihood(requests, disable_tqdm=None))

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        encoded = (self.tok_encode(request.args[0], True) for request in requests)
        texts = [[*rolling_spans(self.prefix_token_id, ids, self.server.length)] for ids in encoded]
        spans = [span for text in texts for span in text]
        scores = iter(score(self.server, spans))
        return [sum(next(scores).log_probability for _ in text) for text in texts]

    def plan(self, task: str, given: dict[str, Any]) -> tuple[Limits, Sampling]:
        """Reads a task's `generation_kwargs`."""
        settings = dict(normalize_gen_kwargs(given))
        stops = list(filter(None, settings.pop("until")))
        limits = Limits.of(self.vocabulary, settings.pop("max_gen_toks"), stops)
        if not 0 < limits.max_tokens < self.server.length:
            raise InputError(
                f"{task} generates up to {limits.max_tokens:,} tokens, and --length is "
                f"{self.server.length:,}, which leaves the prompt no room; raise --length"
            )

        def take(key: str, default: float) -> Any:
            found = settings.pop(key, self.vocabulary.generation_setting(key))
            return default if found is None else found

        # As in transformers, the task's settings lie over the model's, and those over defaults.
        penalty = take("repetition_penalty", 1.0)
        temperature = settings.pop("temperature", 0.0)
        sampling = Sampling(temperature, take("top_k", 50), take("top_p", 1.0), penalty)
        sampled = settings.pop("do_sample")
        for key in NEUTRAL | settings:
            origin = f"{task}'s generation_kwargs" if key in settings else "generation_config.json"
            value = take(key, NEUTRAL[key]) if key in NEUTRAL else settings[key]
            if value != NEUTRAL.get(key) and (sampled or key not in ONLY_IN_SAMPLING):
                raise InputError(
                    f"{origin} sets {key} to {value}, but lfc has only temperature, top_k, top_p "
                    "and repetition_penalty; remove it there (--include takes tasks of your own)"
                )
        return limits, sampling if sampled else Sampling(repetition_penalty=penalty)

    def generate_until(self, requests: list[Any]) -> list[str]:
        plans: dict[str, tuple[Limits, Sampling]] = {}
        queues: dict[Sampling, list[Completion]] = defaultdict(list)
        sequences = []
        for number, request in enumerate(requests):
            context, settings = request.args
            if (key := json.dumps(settings, sort_keys=True)) not in plans:
                plans[key] = self.plan(request.task_name, settings)
            limits, sampling = plans[key]
            room, seed = self.server.length - limits.max_tokens, seed_of(0, number)
            ids = self.keep_last(self.tok_encode(context), [], room)
            sequences.append(Completion(self.vocabulary, ids, limits, seed, continues=False))
            queues[sampling].append(sequences[-1])
        completer = Completer(self.server)
        with tqdm(total=len(sequences), desc="generating", disable=None, leave=False) as bar:
            for sampling, queue in queues.items():
                queue.sort(key=lambda each: each.prompt)  # neighbours then share their examples
                for _ in completer.run(queue, sampling):
                    bar.update()
        texts = ((self.vocabulary.decode(each.ids), each.limits.stop_texts) for each in sequences)
        return [postprocess_generated_text(text, stops, None) for text, stops in texts]
