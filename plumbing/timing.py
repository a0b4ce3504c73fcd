"""The current phase of a step, for the progress display, and the duration of each phase, for the metrics."""

import time
from collections import defaultdict
from collections.abc import Callable

import torch

PHASE_TITLES = {
    "sample_policy": "sampling",
    "sample_teacher": "sampling the teacher",
    "reference": "scoring with the reference",
    "confidence": "scoring confidence",
    "update": "updating",
}


class PhaseTimer:
    def __init__(self) -> None:
        self.seconds = defaultdict[str, float](float)
        self.phase, self.start_time = "", 0.0
        self.describe_progress: Callable[[], str] = str
        self.job = ""  # what the phases belong to, if not to a training step
        self.part, self.part_count = 0, 0  # calls of `begin` in this phase, and how many make up one pass

    def begin(self, phase: str, describe_progress: Callable[[], str] = str) -> None:
        """Begin a phase, which lasts until another begins, or the next part of the current one."""
        if phase != self.phase:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            now = time.perf_counter()
            if self.phase:
                self.seconds[self.phase] += now - self.start_time
            self.phase, self.start_time, self.part = phase, now, 0
        self.part += 1
        self.describe_progress = describe_progress

    def begin_job(self, job: str, part_count: int) -> None:
        self.begin("")
        self.job, self.part_count = job, part_count

    def pop_seconds(self) -> dict[str, float]:
        """End the current job, and return and reset the durations."""
        self.begin_job("", 0)
        durations = {f"seconds_{phase}": total for phase, total in self.seconds.items()}
        self.seconds.clear()
        return durations

    def describe_status(self) -> list[str]:
        count = self.part_count
        part = f"part {(self.part - 1) % count + 1} of {count}" if count > 1 and self.phase else ""
        return [self.job, PHASE_TITLES.get(self.phase, self.phase), part, self.describe_progress()]
