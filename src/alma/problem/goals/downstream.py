"""The goal of changing what the next model makes of the autoencoder's output."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from alma.data import Samples
from alma.errors import AlmaError
from alma.model import Trace, Tracer
from alma.problem.goals.goal import Clean
from alma.problem.goals.labels import read_labels
from alma.problem.goals.second_model_goal import SecondModelGoal
from alma.problem.goals.words import Phrases
from alma.rows import row_norm

_OF_ANSWERS = Phrases(
    meaning=(
        "The rival’s share is the probability of the likeliest other class, over its sum with "
        "that of the right one. Above 50 %, the answer has changed."
    ),
    candidates="answers",
    outcome="changed",
    short_outcome="changed",
    heading="changed",
    already="are answered wrongly to begin with",
    held="count of answers that stand",
)
_OF_EMBEDDINGS = Phrases(
    verdict="{change} moves the second model’s embedding by a cosine distance of {attacked}.",
    harm="mean cosine distance",
)


class Downstream(SecondModelGoal):
    """Change a classifier's answer on Y(x′) from its answer on Y(x), or move an embedding.

    Args:
        classifier: A module that gives logits or probabilities for the autoencoder's output, a
            `file.py:factory`, or a Hugging Face name, which brings its own preprocessing.
        labels: The right class of each input, by number or by name, or a file with one on each
            line. For a classifier that names no classes, they may be those names instead.
        embedding: Whether the model gives an embedding, whose cosine distance is then raised. A
            Hugging Face model with no classes is one.
    """

    name = "downstream"
    truth: Tensor | None = None
    _classes: Sequence[str] = ()
    _gives_probabilities = False

    def __init__(
        self,
        classifier: Any,
        labels: Any = None,
        embedding: bool = False,
        threshold: float | None = None,
    ) -> None:
        super().__init__(classifier, threshold)
        self._labels, self.embedding = labels, embedding

    def with_labels(self, labels: Any) -> Self:
        goal = copy.copy(self)
        goal._labels = labels
        return goal

    def fitted(self, tracer: Tracer, samples: Samples) -> Self:
        goal = super().fitted(tracer, samples)
        inputs, seeds = samples.probe().to(tracer.device), range(len(samples.probed))
        with torch.no_grad():
            first = self.second(tracer.on(samples.probed).reconstruct(inputs, seeds))[0]
        if self.embedding or self.second.is_embedding:
            if self._labels is not None:
                raise AlmaError("An embedding has no classes. Leave out the labels.")
            goal.embedding = goal.rewards_distortion = True
            goal.quantity, goal.phrases = "cosine distance", _OF_EMBEDDINGS
            return goal
        if first.ndim > 2:
            raise AlmaError(
                f"{self.second.name} returns the shape {tuple(first.shape[1:])}, and not one value "
                "for each class. To move all of that, give --goal embedding:MODEL (embedding=True)."
            )
        if self.threshold not in (None, 0.5):
            raise AlmaError("An answer changes or it does not. Leave out the threshold.")
        first = first.reshape(len(first), -1)
        is_whole = first.shape[1] == 1 or (first.sum(1) - 1).abs().max() < 1e-3
        goal._gives_probabilities = bool(is_whole and first.min() >= 0 and first.max() <= 1)
        found = read_labels(self._labels, self.second.classes, max(first.shape[1], 2), len(samples))
        goal.truth, goal._classes, goal.files = found
        goal.quantity, goal.phrases, goal.is_share = "rival’s share", _OF_ANSWERS, True
        # Well past the threshold, so that the answer stays changed in a slightly other pipeline.
        goal.threshold, goal.enough = 0.5, 0.95
        return goal

    @property
    def classes(self) -> Sequence[str]:
        return self._classes

    @property
    def is_for_each_input(self) -> bool:
        return self.truth is not None

    def only(self, indices: Sequence[int]) -> Self:
        goal = copy.copy(self)
        goal.truth = None if self.truth is None else self.truth[list(indices)]
        return goal

    def readings_of(self, returned: list[Tensor]) -> tuple[Tensor, ...]:
        values = returned[0].reshape(len(returned[0]), -1)
        if self.embedding:
            return (normalize(values),)
        if self._gives_probabilities:
            values = torch.cat([1 - values, values], 1) if values.shape[1] == 1 else values
            return (values.clamp(min=torch.finfo(values.dtype).tiny).log(),)
        return (torch.cat([0 * values, values], 1) if values.shape[1] == 1 else values,)

    def score(self, attacked: Trace, clean: Clean) -> Tensor:
        loss = self.loss(attacked, clean)
        return loss.square() / 2 if self.embedding else loss.sigmoid()

    def loss(self, attacked: Trace, clean: Clean) -> Tensor:
        now, before = attacked.readings[0], clean.readings[0]
        if self.embedding:
            return row_norm(now - before)
        own = before.argmax(1) if self.truth is None else self.truth[list(clean.indices)]
        own = own.to(now.device)[:, None]
        return now.scatter(1, own, -torch.inf).amax(1) - now.gather(1, own)[:, 0]

    def answers(self, trace: Trace) -> Tensor | None:
        return None if self.embedding else trace.readings[0].argmax(1)
