"""A sliding detector's whole pipeline in plain loops, to set alma's verdicts against."""

from dataclasses import dataclass

import numpy as np
import torch


@dataclass
class Pipeline:
    model: object
    threshold: float
    window: int | None = None
    stride: int = 1
    alarm: str | None = None

    @property
    def span(self):
        return 1 if self.alarm is None else int(self.alarm.replace(":", "/").split("/")[1])

    @torch.no_grad()
    def series(self, rows):
        """Return each value that is set against the threshold, with its first and last row."""
        length, rows = self.window or 1, torch.tensor(np.array(rows)).float()
        starts = range(0, len(rows) - length + 1, self.stride)
        inputs = torch.stack([rows[start : start + length] for start in starts])
        inputs = inputs if self.window else inputs[:, 0]
        scores = (self.model(inputs) - inputs).square().flatten(1).mean(1).tolist()
        found = []
        for first in range(len(scores) - self.span + 1):
            run = sorted(scores[first : first + self.span], reverse=True)
            is_count = self.alarm is not None and "/" in self.alarm
            value = run[int(self.alarm.split("/")[0]) - 1] if is_count else sum(run) / len(run)
            found.append((value, starts[first], starts[first + self.span - 1] + length - 1))
        return found

    def alarms(self, rows):
        return [(first, last) for value, first, last in self.series(rows) if value > self.threshold]

    def incidents(self, rows):
        """Return the first and last row of each unbroken run of alarms. Those that share merge."""
        found, follows = [], False
        for value, first, last in self.series(rows):
            if value > self.threshold and found and (follows or first <= found[-1][1]):
                found[-1][1] = last
            elif value > self.threshold:
                found.append([first, last])
            follows = value > self.threshold
        return found

    def alarms_on(self, rows, first, last):
        return [(begin, end) for begin, end in self.alarms(rows) if begin <= last and first <= end]
