"""Progress on standard error: a live bar on a terminal, and plain lines anywhere else."""

import contextlib
import sys
import threading
import time
from typing import Any, Self

LINE_SECONDS = 2.0
SILENT_SECONDS = 10.0
"""Where one update takes longer than this, a line says that work goes on."""


class Progress:
    def __init__(self, title: str, metric: str, quiet: bool) -> None:
        self._title, self._metric, self._quiet = title, metric, quiet
        self._first: tuple[int, float, float] | None = None
        self._next_line = 0.0
        self._bar: Any = None
        self._updated, self._done = time.perf_counter(), threading.Event()

    def __enter__(self) -> Self:
        self.say(self._title)
        if not self._quiet and sys.stderr.isatty():
            from rich import console, progress

            text = progress.TextColumn("{task.description}", markup=False)
            columns = progress.BarColumn(20), progress.TaskProgressColumn(), text
            self._bar = progress.Progress(*columns, console=console.Console(stderr=True), refresh_per_second=4)
            self._task = self._bar.add_task("compiling", total=1.0)
            self._bar.start()
        if not self._quiet:
            threading.Thread(target=self._break_silences, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        if self._bar:
            self._bar.stop()

    def say(self, text: str) -> None:
        say(text, self._quiet)

    def _break_silences(self) -> None:
        while not self._done.wait(1.0 if self._bar else SILENT_SECONDS):
            if (silent := time.perf_counter() - self._updated) >= SILENT_SECONDS - 1:
                text = f"still working on one long update, {silent:.0f} s so far"
                self._bar.update(self._task, description=text) if self._bar else self.say(text)

    def show_preparation(self, share: float, seconds: float) -> None:
        self._updated = time.perf_counter()
        if self._bar:
            self._bar.update(self._task, completed=share, description="computing features")
        elif seconds >= self._next_line and share < 1:
            self.say(f"computing features: {share:.0%}")
            self._next_line = seconds + max(LINE_SECONDS, seconds / 20)

    def update(self, steps: int, progress: float, seconds: float, score: float | None) -> None:
        self._updated = time.perf_counter()
        if self._quiet or (not self._bar and seconds < self._next_line and progress < 1):
            return
        parts = [f"step {steps:,}", f"{self._metric} {format_number(score)}"]
        self._first = first = self._first or (steps, progress, seconds)
        if steps > first[0] and progress > first[1]:
            elapsed = seconds - first[2]
            left = round(elapsed * (1 - progress) / (progress - first[1]))
            parts += [f"{(steps - first[0]) / elapsed:,.0f} steps/s", f"{left // 60}:{left % 60:02} left"]
        if self._bar:
            self._bar.update(self._task, completed=progress, description="  ".join(parts))
        else:
            self.say("  ".join([f"{progress:4.0%}", *parts]))
            self._next_line = seconds + max(LINE_SECONDS, seconds / 20)


def say(text: str, quiet: bool) -> None:
    if not quiet:
        with contextlib.suppress(OSError):  # Nobody is reading any more, which is no reason to stop training.
            print(printable(text), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """A file's name may hold characters that a terminal would obey."""
    return text if text.isprintable() else "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def format_number(value: float | None) -> str:
    """A score with about four digits that matter."""
    if value is None:
        return "…"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def format_standard_error(error: float) -> str:
    """Give it to two significant digits."""
    return format_number(float(f"{error:.2g}"))
