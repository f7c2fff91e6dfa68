"""Continues prompts on the server, several at a time, and decides where each one stops."""

import hashlib
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field

from lfc.data.vocabulary import Vocabulary
from lfc.generate.server import Sampling, Server
from lfc.generate.streaming import StopFilter, TextStream


def seed_of(seed: int, number: int) -> int:
    """No two pairs share a seed, as they would with a sum."""
    return int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest()[:6], "little")


@dataclass(frozen=True)
class Limits:
    max_tokens: int
    stop_ids: Collection[int]
    stop_texts: Sequence[str]

    @classmethod
    def of(cls, vocabulary: Vocabulary, max_tokens: int, stops: Sequence[str]) -> "Limits":
        """Special tokens are left out of the text, so one among `stops` is caught by its id."""
        ids = {vocabulary.special[stop] for stop in stops if stop in vocabulary.special}
        return cls(max_tokens, {*vocabulary.stop_ids, *ids}, stops)


@dataclass
class Completion:
    vocabulary: Vocabulary
    prompt: list[int]
    limits: Limits
    seed: int
    continues: bool  # whether the text follows on from the prompt's, as a chat's reply does not
    images: bytes = b""
    ids: list[int] = field(default_factory=list)
    text: str = ""
    reason: str | None = None

    def __post_init__(self) -> None:
        self.stream = TextStream(self.vocabulary.decode, self.prompt if self.continues else [])
        self.filter = StopFilter(self.limits.stop_texts)

    def add(self, token: int, length: int) -> str:
        """Returns the text that the token settles."""
        self.ids.append(token)
        piece = ""
        if token in self.limits.stop_ids:
            self.reason = "stop_token"
        else:
            piece = self.stream.add(token)
            if len(self.ids) >= self.limits.max_tokens:
                self.reason = "max_tokens"
            elif len(self.prompt) + len(self.ids) > length:
                self.reason = "length"
        if self.reason:
            piece += self.stream.finish()
        piece = self.filter.add(piece, last=self.reason is not None)
        if self.filter.stopped:
            self.reason = "stop_text"
        self.text += piece
        return piece


@dataclass
class Rate:
    tokens: int = 0
    seconds: float = 0.0

    def count(self, tokens: int, since: float) -> None:
        self.tokens += tokens
        self.seconds += time.perf_counter() - since

    def __str__(self) -> str:
        speed = f", {self.tokens / self.seconds:,.1f} tokens/s" if self.tokens else ""
        return f"{self.tokens:,} tokens{speed}"


class Completer:
    """A sequence's first new token comes with its prompt, so only the others count as decoded."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.prompt_rate, self.decode_rate = Rate(), Rate()

    def run(
        self,
        waiting: list[Completion],
        sampling: Sampling,
        show: Callable[[str], None] | None = None,
    ) -> Iterator[Completion]:
        """Yields them in order, each once it has ended. One that waits takes the place of the first
        to end, but for a model with images, which are encoded for a whole batch."""
        size = self.server.batch if self.server.takes_images else len(waiting)
        for first in range(0, len(waiting), size):
            unreported = deque(own := waiting[first : first + size])
            for _ in self._advance(deque(own), sampling, show):
                while unreported and unreported[0].reason:
                    yield unreported.popleft()

    def _advance(
        self, waiting: deque[Completion], sampling: Sampling, show: Callable[[str], None] | None
    ) -> Iterator[None]:
        """Yields after each token."""
        batch = [waiting.popleft() for _ in range(min(len(waiting), self.server.batch))]
        since = time.perf_counter()
        prompts = [each.prompt for each in batch]
        request = {"start": prompts, **asdict(sampling), "seeds": [each.seed for each in batch]}
        if any(each.images for each in batch):
            request["images"] = [each.images.hex() for each in batch]
        tokens = self.server.ask(request)["tokens"]
        self.prompt_rate.count(sum(map(len, prompts)), since)
        while True:
            for each, token in zip(batch, tokens, strict=True):
                if token is not None and (piece := each.add(token, self.server.length)) and show:
                    show(piece)
            yield
            entries: list[object] = [each.reason is None for each in batch]
            decoded, read = entries.count(True), 0
            for place, each in enumerate(batch):
                if each.reason and waiting:
                    fresh = batch[place] = waiting.popleft()
                    entries[place] = {"prompt": fresh.prompt, "seed": fresh.seed}
                    read += len(fresh.prompt)
            if not decoded + read:
                return
            since = time.perf_counter()
            tokens = self.server.ask({"next": entries})["tokens"]
            (self.prompt_rate if read else self.decode_rate).count(read or decoded, since)
