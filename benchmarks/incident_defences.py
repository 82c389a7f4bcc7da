"""Which defence keeps a pump's incidents from being hidden, at an equal rate of false alarms?

Each is made from every second incident and stretch of normal running, and tested on the others.
Then the halves change places. Its threshold is set so that the test's normal running raises just
as many alarms as it did without the defence. Give the start of a name to run only that one.
"""

import copy
import runpy
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial

import pandas as pd
import torch
from torch import Tensor, nn

import alma
from benchmarks.detectors import PLANT

FOLDER = PLANT.parent / "incidents"
PUMP = runpy.run_path(str(FOLDER / "detectors.py"))
EPS, THRESHOLD = 0.5, PUMP["PUMP_THRESHOLD"]
COLUMNS = pd.read_csv(FOLDER / "pump_columns.csv")
SLIDING = {"columns": COLUMNS, "window": 10, "stride": 1, "alarm": "3/5", "group": "incident"}

Error = Callable[[Tensor, Tensor], Tensor]
Detector = tuple[nn.Module, Error]


def mean_square(windows: Tensor, outputs: Tensor) -> Tensor:
    return (outputs - windows).square().mean((1, 2))


def drift(windows: Tensor, outputs: Tensor) -> Tensor:
    """The error of each sensor's mean over the window, in which noise cancels."""
    return (outputs - windows).mean(1).square().mean(1)


def windows_of(table: pd.DataFrame) -> list[Tensor]:
    scaled = (table[COLUMNS["column"]] - COLUMNS["mean"].values) / COLUMNS["std"].values
    parts = (torch.tensor(part.values).float() for _, part in scaled.groupby(table["incident"]))
    return [part.unfold(0, 10, 1).mT for part in parts]


def undefended(faults: pd.DataFrame, normal: pd.DataFrame) -> Detector:
    return PUMP["pump"](), mean_square


def on_attacked_faults(faults: pd.DataFrame, normal: pd.DataFrame, **method: str) -> Detector:
    goal, model = alma.goals.Hide(THRESHOLD), PUMP["pump"]()
    defended = alma.defend(model, faults, EPS, goal=goal, normal=normal, **SLIDING, **method)
    return defended, mean_square


def with_gain_penalty(faults: pd.DataFrame, normal: pd.DataFrame, weight: float) -> Detector:
    """Tune on normal windows, with a penalty on how far the output follows noise of size eps."""
    model, windows = copy.deepcopy(PUMP["pump"]()), torch.cat(windows_of(normal))
    optimizer = torch.optim.Adam(model.parameters(), 3e-4)
    torch.manual_seed(0)
    for _ in range(2500):
        batch = windows[torch.randint(len(windows), (128,))]
        outputs, moved = model(batch), model(batch + EPS * torch.randn_like(batch).sign())
        loss = mean_square(batch, outputs) + weight * mean_square(outputs, moved)
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()
    return model, mean_square


def with_ensemble(faults: pd.DataFrame, normal: pd.DataFrame) -> Detector:
    """Score by the largest of four errors, each over its 0.99 quantile in normal running."""
    model, windows = PUMP["pump"](), torch.cat(windows_of(normal))

    def errors(windows: Tensor, outputs: Tensor) -> Tensor:
        sizes = (outputs - windows).abs()
        worst_sensor = sizes.square().mean(1).amax(1)
        both = mean_square(windows, outputs), drift(windows, outputs)
        return torch.stack([*both, sizes.mean((1, 2)).square(), worst_sensor], 1)

    usual = errors(windows, model(windows)).detach().quantile(0.99, 0) / THRESHOLD
    return model, lambda windows, outputs: (errors(windows, outputs) / usual).amax(1)


DEFENCES = {
    "none": undefended,
    "attacked faults, filters": on_attacked_faults,
    "attacked faults, tuned": partial(on_attacked_faults, method="tune", train="all"),
    "gain penalty 1": partial(with_gain_penalty, weight=1),
    "gain penalty 10": partial(with_gain_penalty, weight=10),
    "ensemble of errors": with_ensemble,
}


@torch.no_grad()
def series(detector: Detector, table: pd.DataFrame) -> Tensor:
    model, error = detector
    scores = (error(windows, model(windows)) for windows in windows_of(table))
    return torch.cat([each.unfold(0, 5, 1).median(1).values for each in scores])


def counts(detector: Detector, faults: pd.DataFrame, threshold: float) -> tuple[int, int]:
    """Return how many incidents raise an alarm, and how many of those can be hidden."""
    goal = alma.goals.Hide(threshold, error=detector[1])
    found = alma.attack(detector[0], faults, EPS, goal=goal, **SLIDING)
    return int((found.clean_score > threshold).sum()), int(found.succeeded.sum())


def main() -> None:
    warnings.simplefilter("ignore")
    faults = pd.read_csv(FOLDER / "pump.csv")
    normal = pd.read_csv(FOLDER / "pump_normal.csv").rename(columns={"stretch": "incident"})
    print("| Defence | Caught, of 16 | Can be hidden | Stay caught | False alarms, not reset |")
    print("|---|---|---|---|---|")
    for name, make in DEFENCES.items():
        if sys.argv[1:] and not name.startswith(sys.argv[1]):
            continue
        total = Counter[str]()
        for half in (0, 1):
            seen, unseen = (
                [table[(table["incident"] % 2 == half) == side] for table in (faults, normal)]
                for side in (True, False)
            )
            detector = make(*seen)
            alarms = int((series(undefended(*seen), unseen[1]) > THRESHOLD).sum())
            values = series(detector, unseen[1]).sort(descending=True).values
            caught, hidden = counts(detector, unseen[0], float(values[alarms]))
            total.update(caught=caught, hidden=hidden, values=len(values))
            total.update(alarms=int((values > THRESHOLD).sum()))
        rate = f"{100 * total['alarms'] / total['values']:.1f} %"
        figures = total["caught"], total["hidden"], total["caught"] - total["hidden"]
        print("|", " | ".join(map(str, (name, *figures, rate))), "|", flush=True)


if __name__ == "__main__":
    main()
