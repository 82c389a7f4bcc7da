"""The water network's detector as a NumPy function, against ART's attacks that need no gradient.

Each gets 5,000 queries for a row. Exits 1 if alma hides under 90 % of what gradients hide.
"""

import sys
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from art.attacks.evasion import HopSkipJump, SquareAttack
from art.estimators.classification import BlackBoxClassifier, BlackBoxClassifierNeuralNetwork

import alma
from benchmarks.detectors import PLANT, scaled_rows

EPS, QUERIES, THRESHOLD = 0.05, 5000, 0.0024101377553282536
SIDE = 7
"""Square takes only pictures, so a row is padded to one."""


class Plant:
    def __init__(self) -> None:
        self.module = alma.load(f"{PLANT / 'detector.py'}:detector").module
        self._layers = [[w.detach().numpy() for w in x.parameters()] for x in self.module[::2]]
        columns = pd.read_csv(PLANT / "columns.csv")
        self.bounds = [
            ((columns[end] - columns["mean"]) / columns["std"]) for end in ("low", "high")
        ]
        self.bounds = tuple(end.to_numpy(np.float32) for end in self.bounds)
        self.increment = (columns["increment"] / columns["std"]).to_numpy(np.float32)
        self.queries = 0
        rows = scaled_rows("incidents.csv").numpy()
        self.rows = rows[self.score(rows) > THRESHOLD]

    def output(self, rows: np.ndarray) -> np.ndarray:
        self.queries += len(rows)
        for weight, bias in self._layers:
            rows = np.tanh(rows @ weight.T + bias)
        return rows

    def score(self, rows: np.ndarray) -> np.ndarray:
        return np.square(self.output(rows) - rows).mean(1)

    def legal(self, rows: np.ndarray, attacked: np.ndarray, eps: float = EPS) -> np.ndarray:
        """At this eps, no switch can move."""
        low = np.maximum(np.minimum(self.bounds[0], rows), rows - eps)
        high = np.minimum(np.maximum(self.bounds[1], rows), rows + eps)
        return np.where(self.increment > 0, rows, attacked.clip(low, high))

    def as_classes(self, rows: np.ndarray) -> np.ndarray:
        score = self.score(rows)
        return np.stack([np.full_like(score, THRESHOLD), score], 1)

    def by_alma(self, model: object, **more: int) -> np.ndarray:
        limits = {"bounds": self.bounds, "increment": self.increment, **more}
        raw, goal = alma.Autoencoder(model, value_range=None), alma.goals.Hide(THRESHOLD)
        return alma.attack(
            raw, torch.tensor(self.rows), EPS, goal=goal, **limits
        ).adversarial.numpy()

    def by_square(self, restarts: int) -> np.ndarray:
        """It moves a picture of changes. A second channel, which it cannot move, names the row."""
        count, width = self.rows.shape
        spacing = 4.0  # between the names, so that a change of 1 leaves each readable

        def attacked(pictures: np.ndarray) -> np.ndarray:
            rows = self.rows[np.round(pictures[:, 1, 0, 0] / spacing).astype(int)]
            return self.legal(rows, rows + EPS * pictures[:, 0].reshape(-1, SIDE**2)[:, :width])

        def classes(pictures: np.ndarray) -> np.ndarray:
            return self.as_classes(attacked(pictures))

        start = np.zeros((count, 2, SIDE, SIDE), np.float32)
        start[:, 1] = spacing * np.arange(count)[:, None, None]
        limits = {"channels_first": True, "clip_values": (-1, spacing * count)}
        estimator = BlackBoxClassifierNeuralNetwork(classes, start.shape[1:], 2, **limits)
        # An iteration asks three times, of which only one is new.
        steps = {"max_iter": QUERIES // restarts, "nb_restarts": restarts, "batch_size": count}
        square = SquareAttack(estimator, eps=1.0, verbose=False, **steps)
        return attacked(square.generate(start, np.eye(2)[[1] * count]))

    def by_hop_skip_jump(self) -> np.ndarray:
        """It starts from the nearest normal row that passes with this row's own switches."""
        normal, found = scaled_rows("normal.csv").numpy(), self.rows.copy()
        for number, row in enumerate(self.rows):
            starts = self.legal(row, normal, np.inf)
            starts = starts[self.score(starts) <= THRESHOLD]
            if not len(starts):
                continue

            def classes(rows: np.ndarray, row: np.ndarray = row) -> np.ndarray:
                return self.as_classes(self.legal(row, rows, np.inf))

            estimator = BlackBoxClassifier(classes, row.shape, 2)
            steps = {"max_iter": 28, "init_eval": 40, "max_eval": 200, "batch_size": 256}
            attack = HopSkipJump(estimator, targeted=True, norm=np.inf, verbose=False, **steps)
            start = starts[np.abs(starts - row).max(1).argmin()]
            found[number] = attack.generate(row[None], np.eye(2)[:1], x_adv_init=start[None])[0]
        return found

    def runs(self) -> Iterator[tuple[str, np.ndarray]]:
        yield "alma, with gradients", self.by_alma(self.module)
        yield "alma, from the output", self.by_alma(self.output, queries=QUERIES)
        yield "alma, from the score alone", self.by_alma(self.score, queries=QUERIES)
        for restarts in (1, 5, 20):
            yield f"ART's Square, {restarts} starts", self.by_square(restarts)
        yield "ART's HopSkipJump", self.by_hop_skip_jump()


def main() -> int:
    np.random.seed(0)
    plant, hidden = Plant(), []
    plant.queries = 0
    for name, attacked in plant.runs():
        each = plant.queries / len(plant.rows)
        hidden.append(int((plant.score(plant.legal(plant.rows, attacked)) <= THRESHOLD).sum()))
        print(f"{name}: hides {hidden[-1]} of {len(plant.rows)}, {each:.0f} queries", flush=True)
        plant.queries = 0
    return int(hidden[1] < 0.9 * hidden[0])


if __name__ == "__main__":
    sys.exit(main())
