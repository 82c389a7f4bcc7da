"""A defended model, and the folder that stores it."""

import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from alma.auditing.store import files
from alma.auditing.store.contents import DEFENCE_FILE, FILTERS_FILE, WEIGHTS_FILE
from alma.auditing.store.run_store import Claim, RunStore
from alma.defence import weights
from alma.defence.defence_summary import CleanCost
from alma.defence.filters import Filtered, Place
from alma.defence.identity import behaves_as_stored, identify
from alma.defence.plan import Plan
from alma.defence.purification import Purified
from alma.errors import AlmaError
from alma.model import Autoencoder
from alma.model.fingerprints import weights_digest
from alma.model.restore import seeded
from alma.serialising import from_plain
from alma.tensor_files import read_tensors, write_tensors


class Defended(Autoencoder):
    """What `alma.defend` returns. It has its own copy of the base model."""

    cost: CleanCost | None = None
    """What the defence costs on clean inputs that it was not trained on."""

    def __init__(
        self, base: Autoencoder, plan: Plan, places: Sequence[Place], identity: dict[str, Any]
    ) -> None:
        own = copy_of(base)
        with seeded(plan.seed):
            if plan.method == "hmc":
                purified = Purified(own, identity["latent"][0])
                pixels = None if base.value_range is None else (0.0, 1.0)
                taps: dict[str, Any] = {"latent": "code", "layers": ["code"]}
                super().__init__(purified, value_range=pixels, row=base.hints.row, **taps)
                note = "It is defended by HMC purification of its latent."
            else:
                hints = _under_base(vars(base.hints) | {"latent": identity["latent"]})
                super().__init__(Filtered(own.module, places), arguments=base.arguments, **hints)
                note = f"It is defended by filters before {', '.join(p.layer for p in places)}."
        shape = base.about.input_shape or identity["picture_shape"]
        # All that is known of the base holds, except that its source does not make this model.
        self.about = replace(base.about, source=None, loaded=None)
        self.described(note, input_shape=shape, units="known")
        self._remember(own, plan, places, identity)
        device, dtype = base.placement()
        for tensor in self._added().values():
            tensor.data = tensor.data.to(device=device, dtype=dtype)

    def _remember(
        self, own: Autoencoder, plan: Plan, places: Sequence[Place], identity: dict[str, Any]
    ) -> None:
        self.plan, self.places, self._identity = plan, tuple(places), identity
        self._own = [own]  # in a list, so that its weights are not listed twice
        self.eval()

    @property
    def audited(self) -> Autoencoder:
        """The wrapper that attacks go through."""
        return self

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder for `alma.load`. It has the model's own weights too, if they changed."""
        if self._description()["has_weights"]:
            weights.require_storable(self._own[0])
        digest = weights_digest(self.module.state_dict())
        run = {"kind": "defend", "identity": {"defence": digest}}
        claim = Claim(overwrite, models=self._own[0].about.files)
        with (store := RunStore(Path(folder))).claimed(run, claim):
            self.write(store)

    def _added(self) -> dict[str, Tensor]:
        state = self.module.state_dict(keep_vars=True)
        return {name: tensor for name, tensor in state.items() if not name.startswith("base.")}

    def _description(self) -> dict[str, Any]:
        (own,), first = self._own, self._identity
        now = identify(own, first["input_shape"], first["picture_shape"] is not None)
        # The base may have been trained further, before it was defended or since.
        changed = self.plan.tunes or now["weights"] != (own.about.loaded or first["weights"])
        description = {"plan": self.plan, "places": self.places, "cost": self.cost}
        kept = {name: first[name] for name in ("source", "picture_shape")}
        return description | {"base": now | kept, "has_weights": changed}

    def write(self, store: RunStore) -> None:
        description, started = self._description(), self._own[0].about.working_folder
        folder, source = store.folder.resolve(), description["base"]["source"]
        # Store the working folder only as a run of "..". Any other path would reveal the names of
        # folders that the user did not type.
        if source and started and folder.is_relative_to(started.resolve()):
            way_up = Path(os.path.relpath(started.resolve(), folder)).as_posix()
            description["base"]["source"] = source | {"working_folder": way_up}
        if description["has_weights"]:
            weights.write(self._own[0], store)
        if added := self._added():
            write_tensors(store.output(FILTERS_FILE), added)
        files.write_result(store.output(DEFENCE_FILE), description)


class Tuned(Defended):
    """A copy of the model with other weights. `module` is of the user's own class."""

    def __init__(
        self, base: Autoencoder, plan: Plan, places: Sequence[Place], identity: dict[str, Any]
    ) -> None:
        # The user's class may need an adapter to run, so the wrapper around that does the work.
        nn.Module.__init__(self)
        own = copy_of(base)
        self.module, self.hints, self.value_range = weights.holder(own), own.hints, own.value_range
        self._remember(own, plan, places, identity)

    @property
    def audited(self) -> Autoencoder:
        return self._own[0]

    def __getattr__(self, name: str) -> Any:
        if name in ("about", "arguments", "output_path"):
            return getattr(self.audited, name)
        return super().__getattr__(name)

    def run(
        self, images: Tensor, indices: Sequence[int] | None = None, served: bool = False
    ) -> tuple[Tensor, Any]:
        return self.audited.run(images, indices, served)

    def changed(self, module: nn.Module | None = None, **hints: Any) -> Autoencoder:
        return self.audited.changed(module, **hints)

    def described(self, *notes: str, **about: Any) -> Self:
        self.audited.described(*notes, **about)
        return self

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder for `alma.load`, or for a name in `.safetensors`, the state dict alone.

        The folder has that file as `weights.safetensors`, and what `save_pretrained` writes.
        """
        if Path(folder).suffix == ".safetensors":
            weights.write_file(self.audited, Path(folder), overwrite)
        else:
            super().save(folder, overwrite=overwrite)

    def _added(self) -> dict[str, Tensor]:
        return {}


def defended_for(
    base: Autoencoder, plan: Plan, places: Sequence[Place], identity: dict[str, Any]
) -> Defended:
    return (Tuned if plan.tunes else Defended)(base, plan, places, identity)


def is_defence_folder(path: Path) -> bool:
    return (path / DEFENCE_FILE).is_file()


def restore(folder: Path, find_base: Callable[[dict[str, Any] | None], Autoencoder]) -> Defended:
    """Read a saved defence. `find_base` is given the `alma.load` call that made its base."""
    description = files.read_json(folder / DEFENCE_FILE)
    try:
        identity, plan = description["base"], from_plain(Plan, description["plan"])
        places = [Place(**place) for place in description["places"]]
        cost = description["cost"] and from_plain(CleanCost, description["cost"])
    except (KeyError, TypeError) as error:
        raise AlmaError(f"{folder / DEFENCE_FILE} lacks some entries. Restore it.") from error
    base = find_base(identity["source"])
    source, doubts = base.about.source, (*base.about.warnings, *identity["warnings"])
    base = base.changed(**identity["hints"])
    base.described(units="known", warnings=tuple(dict.fromkeys(doubts)))
    defended = defended_for(base, plan, places, identity | {"source": source or identity["source"]})
    (own,), defended.cost = defended._own, cost
    refusal = f"The defence in {folder} was made for a base model with other {{}}. "
    refusal += "Give that model, or defend this one afresh."
    if description["has_weights"]:
        weights.read(own, folder / WEIGHTS_FILE, refusal.replace("{}", "layers"))
        own.described(loaded=own.about.loaded or "unknown")  # so that they are saved again
    if weights_digest(own.module.state_dict()) != identity["weights"]:
        raise AlmaError(refusal.replace("{}", "weights"))
    if not behaves_as_stored(own, identity):
        raise AlmaError(refusal.replace("{}", "outputs, though the same weights"))
    if added := defended._added():
        _fill(added, folder / FILTERS_FILE)
    return defended


def _fill(added: dict[str, Tensor], path: Path) -> None:
    stored = read_tensors(path)
    if {k: v.shape for k, v in stored.items()} != {k: v.shape for k, v in added.items()}:
        raise AlmaError(f"{path} belongs to another defence. Restore it.")
    for name, tensor in added.items():
        tensor.data.copy_(stored[name])


def _under_base(hints: dict[str, Any]) -> dict[str, Any]:
    def renamed(names: Sequence[str] | None) -> list[str] | None:
        return [f"base.{name}" for name in names] if names else None

    surrogates = {f"base.{name}": stand_in for name, stand_in in hints["surrogates"].items()}
    latent = [name for name in hints["latent"] if name != "model"]
    return hints | {
        "latent": renamed(latent),
        "layers": renamed(hints["layers"]),
        "surrogates": surrogates,
    }


@torch.inference_mode(False)
def copy_of(model: Autoencoder) -> Autoencoder:
    # deepcopy refuses tensors with a graph, which weight_norm and cached activations leave about.
    cached = (v for m in model.modules() for v in vars(m).values() if isinstance(v, Tensor))
    known = {id(tensor): tensor.detach().clone() for tensor in cached if not tensor.is_leaf}
    return model.changed(copy.deepcopy(model.module, known))
