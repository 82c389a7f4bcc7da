"""Make what a check or a smaller eps has found a part of the default attack's result."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from alma.analysis.checks import MARGIN, Rival
from alma.problem import Outcome
from alma.rows import marked, spread
from alma.search.attack import Attack, Deltas, joined
from alma.search.search import Found
from alma.store import files
from alma.store.shards import Shards

_ROUNDING = 1e-3
"""A smaller lead than this share may be the rounding of another batch."""


@dataclass(frozen=True)
class Keeper:
    attack: Attack
    shards: Shards
    write: Callable[[Outcome], None]

    def from_smaller(self, smaller: Shards) -> None:
        own, theirs = (shards.scores()[0] for shards in (self.shards, smaller))
        if self.attack.settings.universal:
            if self._leads(self._merit(theirs).mean(), self._merit(own).mean()):
                self._share(smaller.perturbations([]), "a smaller eps")
            return
        ahead = own["index"][self._leads(self._merit(theirs), self._merit(own))].tolist()
        if ahead:
            self._offer(ahead, smaller.holding(ahead), "a smaller eps")

    def from_rival(self, rival: Rival, outcomes: Iterable[Outcome] | None = None) -> None:
        """Keep what `rival` found on the checked inputs, or else in these `outcomes`."""
        if self.attack.settings.universal:
            if rival.won and rival.shared is not None:
                self._share(rival.shared, rival.method)
            return
        own = self.shards.scores()[0]
        merits = dict(zip(own["index"].tolist(), self._merit(own).tolist(), strict=True))
        found: dict[int, Tensor] = {}
        for outcome in rival.outcomes if outcomes is None else outcomes:
            merit = self._merit(outcome.scores).cpu()
            leads = self._leads(merit, torch.tensor([merits[i] for i in outcome.indices]))
            deltas = (outcome.tensors["attacked"] - outcome.tensors["original"]).cpu()
            found |= {outcome.indices[row]: deltas[row] for row in marked(leads).tolist()}
        self._offer(list(found), lambda rows: torch.stack([found[i] for i in rows]), rival.method)

    def _merit(self, scores: dict[str, Tensor]) -> Tensor:
        gain = self.attack.problem.gain(scores["score"], scores["clean_score"])
        if "radius" not in scores:
            return gain
        return gain + 1 / (1 + scores["radius"] / min(self.attack.problem.threat.eps, 1))

    def _leads(self, new: Tensor, old: Tensor, share: float = _ROUNDING) -> Tensor:
        # Choosing by the very draws that score a random model would flatter small leads.
        share = MARGIN if self.attack.problem.tracer.random else share
        return new > old + share * old.abs()

    def _offer(self, indices: Sequence[int], deltas: Deltas, method: str) -> None:
        """Write again each stored batch in which one of these perturbations does better."""
        wanted = set(indices)
        for name, stored in list(self.shards) if wanted else ():
            rows = stored["index"].tolist()
            places = [place for place, index in enumerate(rows) if index in wanted]
            if places:
                self._improve(name, stored, places, deltas, method)

    def _improve(
        self, name: str, stored: dict[str, Tensor], places: list[int], deltas: Deltas, method: str
    ) -> None:
        attack, rows = self.attack, stored["index"].tolist()
        best, merit = stored["perturbation"].clone(), self._merit(stored).double().clone()
        methods, before = self.shards.methods(name), merit.clone()

        def take(places: list[int], outcomes: Iterable[Outcome]) -> None:
            found = joined(outcome.tensors | outcome.scores for outcome in outcomes)
            new = self._merit(found).to(merit)
            leads, delta = self._leads(new, merit[places]), found["attacked"] - found["original"]
            best[places] = delta.to(best).where(spread(leads, best), best[places])
            merit[places] = new.where(leads, merit[places])

        take(places, attack.replay([rows[place] for place in places], deltas))
        # A clear lead means that the search missed something, and there may be more of it.
        far = marked(self._leads(merit, before, MARGIN)).tolist()
        place_of = {index: place for place, index in enumerate(rows)}

        def kept(indices: Sequence[int]) -> Tensor:
            return best[[place_of[index] for index in indices]]

        if far:
            take(far, attack.carry_on([rows[place] for place in far], kept))
        if (merit > before).any():
            for place in marked(merit > before).tolist():
                methods[place] = method.format(methods[place])
            parts = list(attack.replay(rows, kept))
            tensors, scores = joined(p.tensors for p in parts), joined(p.scores for p in parts)
            self.write(Outcome(rows, tensors, scores, methods))

    def _share(self, delta: Tensor, method: str) -> None:
        attack, shards, store = self.attack, self.shards, self.shards.store
        method = method.format(attack.shared.methods[0] if attack.shared else "")
        for name, _ in list(shards):  # first, so that no stored score is ever of another change
            store.remove(name)
        tensors = {"perturbation": delta, "fitted_to": torch.tensor(attack.fitted)}
        files.write_tensors(store.output(shards.universal), tensors, {"method": method})
        attack.shared = Found(delta, [method])
        for outcome in attack.run(attack.scored):
            self.write(outcome)
