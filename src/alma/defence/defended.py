"""A defended model, and the folder that stores it."""

import copy
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from alma.defence.filters import Filtered, Place
from alma.defence.plan import Plan
from alma.defence.purification import Purified
from alma.errors import AlmaError
from alma.model import Autoencoder, traced
from alma.model.fingerprints import behaviour_of, weights_digest
from alma.model.state import seeded
from alma.results.plain import from_plain, to_plain
from alma.rows import generator_for
from alma.store import files
from alma.store.run_store import RunStore, behaves_alike

DESCRIPTION_FILE = "defence.json"
WEIGHTS_FILE = "filters.safetensors"


class Defended(Autoencoder):
    """What `alma.defend` returns. It has its own copy of the base model."""

    def __init__(
        self, base: Autoencoder, plan: Plan, places: Sequence[Place], identity: dict[str, Any]
    ) -> None:
        own = base.changed(_copy_of(base.module))
        with seeded(plan.seed):
            if plan.method == "hmc":
                purified = Purified(own, identity["latent"][0])
                pixels = None if base.value_range is None else (0.0, 1.0)
                super().__init__(purified, value_range=pixels, latent="code", layers=["code"])
                note = "It is defended by HMC purification of its latent."
            else:
                hints = _under_base(vars(base.hints) | {"latent": identity["latent"]})
                super().__init__(Filtered(own.module, places), **hints)
                note = f"It is defended by filters before {', '.join(p.layer for p in places)}."
        self.described(
            *base.about.notes, note, input_shape=base.about.input_shape or identity["picture_shape"]
        )
        self.plan, self.places, self._identity = plan, tuple(places), identity
        device, dtype = base.placement()
        for tensor in self._added().values():
            tensor.data = tensor.data.to(device=device, dtype=dtype)
        self.eval()

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the filters and the base model's identity, for `alma.load`."""
        run = {"kind": "defend", "identity": {"defence": weights_digest(self._added())}}
        with (store := RunStore(Path(folder))).claimed(run, overwrite):
            self.write(store)

    def _added(self) -> dict[str, Tensor]:
        state = self.module.state_dict(keep_vars=True)
        return {name: tensor for name, tensor in state.items() if not name.startswith("base.")}

    def write(self, store: RunStore) -> None:
        files.write_tensors(store.output(WEIGHTS_FILE), self._added())
        description = {"plan": self.plan, "places": self.places, "base": self._identity}
        files.write_result(store.output(DESCRIPTION_FILE), description)


def identify(base: Autoencoder, shape: Sequence[int], pictures: bool) -> dict[str, Any]:
    """Describe a base model well enough to find it again, and to refuse any other."""
    image = torch.rand((1, *shape), generator=generator_for("identity"))
    if len(shape) == 3:  # large blocks, since a model for pictures makes mere grey of fine noise
        image = nn.functional.interpolate(image[..., :4, :4], tuple(shape[1:]))
    with traced(base, image) as tracer:
        latent, behaviour = [tap.name for tap in tracer.layout.latents], behaviour_of(tracer, image)
    storable = {k: v for k, v in vars(base.hints).items() if k != "surrogates" and not callable(v)}
    return {
        "source": base.about.source,
        "weights": weights_digest(base.module.state_dict()),
        "behaviour": behaviour,
        "hints": storable,
        "latent": latent,
        "input_shape": list(shape),
        "picture_shape": list(shape) if pictures else None,
    }


def is_defence_folder(path: Path) -> bool:
    return (path / DESCRIPTION_FILE).is_file()


def restore(folder: Path, find_base: Callable[[dict[str, Any] | None], Autoencoder]) -> Defended:
    """Read a saved defence. `find_base` is given the `alma.load` call that made its base."""
    description = files.read_json(folder / DESCRIPTION_FILE)
    try:
        identity, plan = description["base"], from_plain(Plan, description["plan"])
        places = [Place(**place) for place in description["places"]]
    except (KeyError, TypeError) as error:
        raise AlmaError(f"{folder / DESCRIPTION_FILE} lacks some entries. Restore it.") from error
    base = find_base(identity["source"])
    refusal = f"The defence in {folder} was made for a base model with other {{}}. "
    refusal += "Give that model, or defend this one afresh."
    if weights_digest(base.module.state_dict()) != identity["weights"]:
        raise AlmaError(refusal.replace("{}", "weights"))
    source, base = base.about.source, base.changed(**identity["hints"])
    found = identify(base, identity["input_shape"], False)["behaviour"]
    if not behaves_alike(identity["behaviour"], to_plain(found)):
        raise AlmaError(refusal.replace("{}", "outputs, though the same weights"))
    defended = Defended(base, plan, places, identity | {"source": source or identity["source"]})
    stored, added = files.read_tensors(folder / WEIGHTS_FILE), defended._added()
    if {k: v.shape for k, v in stored.items()} != {k: v.shape for k, v in added.items()}:
        raise AlmaError(f"{folder / WEIGHTS_FILE} belongs to another defence. Restore it.")
    for name, tensor in added.items():
        tensor.data.copy_(stored[name])
    return defended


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


def _copy_of(module: nn.Module) -> nn.Module:
    # deepcopy refuses tensors with a graph, which weight_norm and cached activations leave about.
    cached = (v for m in module.modules() for v in vars(m).values() if isinstance(v, Tensor))
    return copy.deepcopy(module, {id(t): t.detach().clone() for t in cached if not t.is_leaf})
