"""Defer Ctrl-C, SIGTERM and SIGHUP until the current work is saved, even if the terminal or pipe has closed."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, NoReturn

import fsdp
from plumbing.console import print_rank_zero
from plumbing.progress import Progress
from plumbing.timing import PhaseTimer


class TolerantStream:
    """Discards output once writes fail. Ctrl-C also ends `tee`, and a closed terminal rejects every write."""

    def __init__(self, stream: Any):
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            with open(os.devnull, "wb") as devnull:
                os.dup2(devnull.fileno(), self.stream.fileno())
        return len(text)


class SignalHandler(ExitStack):
    """Installs itself and the tolerant streams. `close` restores the previous handlers and streams."""

    def __init__(self, unit: str):
        super().__init__()
        self.unit, self.pending_signal, self.user_count = unit, 0, 0
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            numbers.append(signal.SIGHUP)
        for number in numbers:
            self.callback(signal.signal, number, signal.signal(number, self))
        self.enter_context(redirect_stdout(TolerantStream(sys.stdout))).write("")  # flush what is buffered
        self.enter_context(redirect_stderr(TolerantStream(sys.stderr)))

    def __call__(self, number: int, frame: object) -> None:
        # torchrun forwards the first Ctrl-C as SIGINT, and the second as SIGTERM.
        if self.pending_signal == signal.SIGINT and number in (signal.SIGINT, signal.SIGTERM):
            raise KeyboardInterrupt
        self.pending_signal = number
        with suppress(OSError):  # not print, which this signal may have interrupted
            if fsdp.get_rank() == 0:
                os.write(2, f"\nSaving and stopping after this {self.unit}. A second Ctrl-C stops at once.\n".encode())

    def get_pending_signal(self) -> int:
        """The signal that any rank has received, or 0."""
        return max(fsdp.all_gather(self.pending_signal))


@contextmanager
def defer_signals(unit: str) -> Iterator[SignalHandler]:
    """Interleaved runs leave this block in any order, so they share one handler, which the last of them removes."""
    installed = signal.getsignal(signal.SIGTERM)
    handler = installed if isinstance(installed, SignalHandler) else SignalHandler(unit)
    handler.user_count += 1
    try:
        yield handler
    finally:
        handler.user_count -= 1
        if not handler.user_count:
            handler.close()


def exit_on_signal(number: int, message: str) -> NoReturn:
    print_rank_zero(message)
    if hasattr(sys, "ps1"):  # a notebook reports SystemExit as an error
        raise KeyboardInterrupt from None
    raise SystemExit(128 + number)


def iterate_interruptibly[T](parts: Sequence[T], name: str, timer: PhaseTimer) -> Iterator[T]:
    """A progress bar over parts that the caller saves one by one. A signal ends the program between two of them."""
    with defer_signals("part") as handler, Progress(name, len(parts), unit="part", timer=timer) as progress:
        for part in parts:
            yield part
            progress.advance()
            if number := handler.get_pending_signal():
                exit_on_signal(number, "Saved this part. The same command resumes.")
