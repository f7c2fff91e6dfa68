"""Shows on standard error how far tokenizing has got."""

import sys
import time

TERMINAL_SECONDS = 0.5
LOG_SECONDS = 10.0


class Progress:
    """One line that is rewritten on a terminal, and a line now and then in a log."""

    def __init__(self, total_bytes: int) -> None:
        self._total_bytes = max(total_bytes, 1)
        self._bytes = 0.0
        self._tokens = 0
        self._terminal = sys.stderr.isatty()
        self._started = self._shown = time.monotonic()

    def add_bytes(self, count: float) -> None:
        self._bytes += count

    def add_tokens(self, count: int) -> None:
        self._tokens += count
        now = time.monotonic()
        if now - self._shown < (TERMINAL_SECONDS if self._terminal else LOG_SECONDS):
            return
        self._shown = now
        share = min(self._bytes / self._total_bytes, 1)
        rate = self._tokens / (now - self._started)
        line = f"{share:.0%} read, {self._tokens:,} tokens, {rate:,.0f} a second"
        sys.stderr.write(f"\r{line}\x1b[K" if self._terminal else f"{line}\n")
        sys.stderr.flush()

    def clear(self) -> None:
        if self._terminal and self._shown > self._started:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()
