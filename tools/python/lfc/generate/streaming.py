"""Turns tokens into text one at a time, giving out only what no later token can change."""

from collections.abc import Callable, Sequence

UNFINISHED = "\ufffd"  # what a decoder makes of the first bytes of a character
CHARACTER_BYTES = 4


class TextStream:
    """A decoder may treat the start of a text apart, as when it drops the first space.

    So new tokens are decoded behind those that came just before, whose own text is then cut off.
    """

    def __init__(self, decode: Callable[[list[int]], str], context: Sequence[int] = ()) -> None:
        self.decode = decode
        self.context = list(context)
        self.context_text = decode(self.context)
        self.pending: list[int] = []

    def add(self, token: int) -> str:
        self.pending.append(token)
        text = self.decode(self.context + self.pending)
        if not text.endswith(UNFINISHED):
            return self.release(text)
        # With byte fallback a bad byte spoils all bytes after it, unless those are decoded apart.
        for count in range(1, min(len(self.pending), CHARACTER_BYTES + 1)):
            bad, good = self.pending[:-count], self.pending[-count:]
            if (whole := self.decode(good)) and UNFINISHED not in whole:
                self.context, self.context_text, self.pending = good, whole, []
                return self.decode(bad) + whole
        return ""

    def finish(self) -> str:
        return self.release(self.decode(self.context + self.pending))

    def release(self, text: str) -> str:
        alone = self.decode(self.pending)
        # A bad byte spoils those before it too, which have been given out.
        piece = text[len(self.context_text) :] if text.startswith(self.context_text) else alone
        if alone:
            self.context, self.context_text = self.pending, alone
        else:
            self.context, self.context_text = self.context + self.pending, text
        self.pending = []
        return piece


class StopFilter:
    """Passes text on up to the first stop text, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self.held = ""
        self.stopped = False

    def add(self, piece: str, last: bool = False) -> str:
        text = self.held + piece
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.held, self.stopped = "", True
            return text[: min(found)]
        begun = (n for stop in self.stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
        cut = len(text) - (0 if last else max(begun, default=0))
        self.held = text[cut:]
        return text[:cut]
