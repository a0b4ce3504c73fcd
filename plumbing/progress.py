"""A progress bar on a terminal, and periodic log lines anywhere else. Both show the current phase."""

import sys
import threading
import time
from contextlib import suppress
from typing import Self

from tqdm import tqdm

import fsdp
from plumbing.console import print_rank_zero
from plumbing.timing import PhaseTimer

LOG_INTERVAL_RANGE = (15, 600)  # seconds; within this range, the interval is a tenth of the elapsed time


def format_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} seconds"


class Progress:
    """A background thread on rank 0 refreshes the display. With no `total`, only slow work prints anything."""

    def __init__(self, name: str, total: int = 0, done: int = 0, unit: str = "step", timer: PhaseTimer | None = None):
        self.name, self.total, self.done, self.unit, self.timer = name, total, done, unit, timer
        self.metrics: dict[str, float] = {}
        self.start_time = self.print_time = time.monotonic()
        on_terminal = total and fsdp.get_rank() == 0 and sys.stderr.isatty()
        self.bar = tqdm(desc=name, total=total, initial=done, unit=unit, dynamic_ncols=True) if on_terminal else None
        self.closed, self.thread = threading.Event(), threading.Thread(target=self.refresh_until_closed, daemon=True)
        self.thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.closed.set()
        self.thread.join()
        if self.bar is not None:
            self.bar.set_postfix_str(self.format_status(with_phase=False), refresh=False)
            self.bar.close()

    def format_status(self, with_phase: bool) -> str:
        phase = []
        with suppress(OSError):  # a file whose size is being read may be renamed
            phase = self.timer.describe_status() if with_phase and self.timer else []
        return ", ".join(filter(None, [*phase, *(f"{name} {value:.2f}" for name, value in self.metrics.items())]))

    def print_status(self, with_phase: bool, force: bool = False) -> None:
        elapsed = time.monotonic() - self.start_time
        interval = min(max(elapsed / 10, LOG_INTERVAL_RANGE[0]), LOG_INTERVAL_RANGE[1])
        if self.bar is not None:
            self.bar.set_postfix_str(self.format_status(with_phase), refresh=with_phase or force)
        elif force or time.monotonic() - self.print_time > interval:
            self.print_time = time.monotonic()
            count = f" {self.unit} {self.done}/{self.total}" if self.total else ""
            line = f"{self.name}{count} after {format_duration(elapsed)}: {self.format_status(with_phase)}"
            print_rank_zero(line.removesuffix(": "))

    def refresh_until_closed(self) -> None:
        while not self.closed.wait(min(1, LOG_INTERVAL_RANGE[0])):
            self.print_status(with_phase=True)

    def advance(self, count: int = 1, force_print: bool = False) -> None:
        self.done += count
        self.print_status(with_phase=False, force=force_print)
        if self.bar is not None:
            self.bar.update(count)
