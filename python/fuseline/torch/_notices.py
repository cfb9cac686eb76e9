"""What the user is told: the work that stays in PyTorch, and the progress of a first call."""

import contextlib
import logging
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

_MOST_LISTED = 8
_PATIENCE_SECONDS = 3.0
_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, __file__))


class Fallback(NamedTuple):
    """An op, or a piece of Python, that PyTorch runs."""

    what: str
    why: str
    line: str = ""

    def __str__(self) -> str:
        return f"{self.what}{self.line and ' at '}{self.line}: {self.why}"


def users_line(stack: Sequence[tuple[str, int]]) -> str:
    """The innermost line of a stack that is outside PyTorch and Fuseline, if there is one."""
    own = [frame for frame in stack if not frame[0].startswith(_LIBRARIES)]
    return "{}:{}".format(*own[-1]) if own else ""


def describe(fallbacks: Iterable[Fallback]) -> str:
    distinct = [f"\n  {fallback}" for fallback in dict.fromkeys(fallbacks)]
    rest = len(distinct) - _MOST_LISTED
    more = f"\n  and {rest} more, which fuseline.torch.explain lists" if rest > 0 else ""
    return "".join(distinct[:_MOST_LISTED]) + more


def warn(message: str) -> None:
    warnings.warn(f"fuseline: {message}", RuntimeWarning, stacklevel=3)


class _Progress:
    """Logs the current step whenever the user has waited for a while without a word."""

    def __init__(self) -> None:
        self._started = self._told = self._ended = -_PATIENCE_SECONDS

    @contextlib.contextmanager
    def __call__(self, step: str) -> Iterator[None]:
        if time.monotonic() - self._ended > _PATIENCE_SECONDS:
            self._started = self._told = time.monotonic()
        self._ended = float("inf")
        is_done = threading.Event()
        threading.Thread(target=self._report, args=(step, is_done), daemon=True).start()
        try:
            yield
        finally:
            is_done.set()
            self._ended = time.monotonic()

    def _report(self, step: str, is_done: threading.Event) -> None:
        def until_due() -> float:
            """The silences grow with the wait."""
            silence = max(_PATIENCE_SECONDS, (self._told - self._started) / 2)
            return self._told + silence - time.monotonic()

        while not is_done.wait(until_due()):
            if until_due() <= 0:
                self._told = time.monotonic()
                waited = self._told - self._started
                logging.getLogger("fuseline").warning("fuseline: %s (%.0f s)", step, waited)


progress = _Progress()
