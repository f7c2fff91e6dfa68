"""Ends a command with the `lfc` program, by an exception, so that it removes its drafts."""

import ctypes
import multiprocessing
import signal

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PR_SET_PDEATHSIG = 1


def _interrupt(*_: object) -> None:
    for number in ENDING_SIGNALS:  # a second one would cut the cleaning short
        signal.signal(number, lambda *_: None)
    for worker in multiprocessing.active_children():
        worker.kill()
        worker.join()
    raise KeyboardInterrupt


def interrupt_on_signals() -> None:
    """Also when the parent is killed. A signal that is ignored, as under nohup, stays so."""
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
