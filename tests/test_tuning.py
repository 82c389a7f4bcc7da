"""Tuning: which weights change, what that may cost, and how the result is stored."""

import copy
import json
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import alma
from alma import demo
from alma.defence import training
from alma.model import noise, restore
from tests import models
from tests.support import MODELS

pytestmark = pytest.mark.filterwarnings("ignore:The defence")

EPS = 8 / 255
FREE = {"method": "tune", "max_psnr_drop": 50, "max_latent_drift": 50, "max_latent_change": 50}


class Tokeniser(nn.Module):
    """No part has a telling name."""

    def __init__(self):
        super().__init__()
        self.c, self.a = nn.ConvTranspose2d(2, 3, 4, 4), nn.Conv2d(3, 6, 4, 4)
        self.b, self.gain = nn.Conv2d(6, 2, 1), nn.Parameter(torch.ones(6, 1, 1))
        self.table = nn.Parameter(0.2 * torch.randn(32, 2))

    def forward(self, images):
        code = self.b(self.gain * self.a(images.to(self.c.weight.dtype))).movedim(1, -1)
        return self.c(self.table[torch.cdist(code, self.table).argmin(-1)].movedim(-1, 1))


class Sampling(nn.Module):
    def __init__(self, spread=0.1):
        super().__init__()
        self.encoder, self.decoder, self.spread = nn.Linear(9, 3), nn.Linear(3, 9), spread

    def forward(self, rows):
        code = self.encoder(rows)
        return self.decoder(code + self.spread * torch.randn_like(code))


@pytest.fixture
def small(crops):
    return crops[:16, :, :8, :8].clone()


def changed(model, other):
    own = model.state_dict()
    return {k.split(".")[0] for k, v in other.state_dict().items() if not torch.equal(v, own[k])}


@pytest.mark.parametrize(
    ("part", "names"),
    [
        ("encoder", {"a", "b", "gain"}),
        ("decoder", {"c"}),
        ("all", {"a", "b", "c", "gain", "table"}),
    ],
)
def test_only_the_named_part_changes_in_a_copy_of_the_users_class(small, part, names):
    model = Tokeniser()
    untouched = copy.deepcopy(model)
    tuned = alma.defend(model, small, EPS, train=part, steps=3, **FREE)
    assert type(tuned.module) is Tokeniser and changed(model, tuned.module) == names
    assert not changed(model, untouched) and model.training
    assert all(weight.requires_grad and weight.grad is None for weight in tuned.module.parameters())


@pytest.mark.slow
def test_tuning_lowers_the_damage_within_the_limits_on_unseen_images(vae, crops):
    unseen, squares = crops[1::8], demo.crops(320).take(range(320))
    tuned = alma.defend(vae, squares, EPS, method="tune", steps=40, max_latent_change=50)
    before, after = (alma.attack(m, unseen, EPS, steps=20).mean_damage for m in (vae, tuned.module))
    errors = [(m(unseen) - unseen).square().mean() for m in (vae, tuned.module)]
    assert after < 0.85 * before and 10 * (errors[1] / errors[0]).log10() <= 0.5


@pytest.mark.slow
def test_by_default_tuning_gains_without_shrinking_the_latents(vae, crops):
    unseen, squares = crops[1::8], demo.crops(320).take(range(320))
    tuned = alma.defend(vae, squares, EPS, method="tune", steps=40)
    before, after = (alma.attack(m, unseen, EPS, steps=20).mean_damage for m in (vae, tuned.module))
    assert after < 0.95 * before
    assert max(tuned.cost.latent_spread, tuned.cost.latent_shift) <= 0.03


def test_weights_go_back_until_the_latents_stay_as_close_as_asked_and_python_warns():
    model = nn.Sequential(OrderedDict(encoder=nn.Linear(9, 3), decoder=nn.Linear(3, 9)))
    rows, options = torch.rand(400, 9), FREE | {"max_latent_drift": 2e-5, "steps": 1}
    with pytest.warns(UserWarning, match="weakened to .*--max-latent-drift.* Try"):
        tuned = alma.defend(model, rows, 0.1, **options)
    new, old = (m.encoder(rows) for m in (tuned.module, model))
    assert 0 < (new - old).norm() / old.norm() < 2.2e-5


def test_a_wish_that_cannot_be_met_is_refused_before_the_folder_is_taken(tmp_path):
    tied = nn.Sequential(nn.Linear(9, 9, bias=False), nn.Tanh(), nn.Linear(9, 9, bias=False))
    tied[2].weight = tied[0].weight
    wishes = {
        "--train all": {"method": "tune"},
        "--method tune": {"train": "all"},
        "no places": {"method": "tune", "places": "0"},
        "nothing to defend": {"goal": alma.goals.Hide(100)},
    }
    for remedy, options in wishes.items():
        with pytest.raises(alma.AlmaError, match=remedy):
            alma.defend(tied, torch.rand(8, 9), 0.1, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_saved_weights_load_strictly_and_through_the_weights_flag(crops, tmp_path):
    tuned = alma.defend(alma.load(f"{MODELS}:Altered"), crops[:8], steps=2, **FREE)
    tuned.save(tmp_path / "saved"), tuned.save(tmp_path / "alone.safetensors")
    fresh = models.Altered()
    fresh.load_state_dict(load_file(tmp_path / "alone.safetensors"))
    by_flag = alma.load(f"{MODELS}:Altered", weights=tmp_path / "saved/weights.safetensors")
    for model in (fresh, by_flag, alma.load(tmp_path / "saved", run_code=True)):
        assert torch.equal(model(crops), tuned(crops))
    assert not torch.equal(tuned(crops), models.Altered()(crops))
    with pytest.raises(alma.AlmaError, match="exists"):
        tuned.save(tmp_path / "alone.safetensors")
    with pytest.raises(alma.AlmaError, match="other layers"):
        alma.load(tmp_path / "saved", base=models.grey())


@pytest.mark.slow
def test_a_diffusers_model_comes_back_as_its_own_class_and_format(small, tmp_path):
    kind = pytest.importorskip("diffusers").AutoencoderKL
    model = kind(block_out_channels=(4,), norm_num_groups=2, sample_size=8)
    tuned = alma.defend(model, small, steps=2, **FREE)
    tuned.save(tmp_path)
    assert type(tuned.module) is kind and changed(model, tuned.module) == {"encoder", "quant_conv"}
    assert not changed(tuned.module, kind.from_pretrained(tmp_path))
    assert torch.equal(alma.load(tmp_path, base=model)(small), tuned(small))
    assert alma.attack(tuned, small[:2], steps=2).damage.all()


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_base_that_was_trained_further_is_saved_with_its_filters(tmp_path, when):
    base, rows = alma.load(f"{MODELS}:Altered"), demo.crops(4).take(range(4))
    base.module.vae.fc1.bias.data += 0.1 * (when == "before")
    defended = alma.defend(base, rows, steps=1)
    defended.module.base.vae.fc1.bias.data += 0.1 * (when == "after")
    defended.save(tmp_path / "first")
    alma.load(tmp_path / "first", run_code=True).save(tmp_path / "second")
    assert torch.equal(alma.load(tmp_path / "second", run_code=True)(rows), defended(rows))


@pytest.mark.parametrize("method", ["fresh", "tune"])
def test_a_sampling_model_loads_where_its_seeds_give_other_draws(tmp_path, monkeypatch, method):
    model = Sampling()
    alma.defend(model, torch.rand(8, 9), 0.1, method=method, steps=1).save(tmp_path)
    monkeypatch.setattr(noise, "seed_torch", lambda seed, on: restore.seed_torch(seed + 1, on))
    assert alma.load(tmp_path, base=model).plan.method == method
    model.spread = 0.5
    with pytest.raises(alma.AlmaError, match="other outputs"):
        alma.load(tmp_path, base=model)


@pytest.mark.slow
def test_interrupted_tuning_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_SECONDS_BETWEEN_SAVES", 0)
    model, rows, seen = models.detector(), torch.rand(8, 40), []
    options = {"eps": 0.05, "method": "tune", "steps": 10, "effort": "quick"}

    def interrupt(done):
        if done > 0.3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        alma.defend(model, rows, out=tmp_path, progress=interrupt, **options)
    resumed = alma.defend(model, rows, out=tmp_path, progress=seen.append, **options)
    assert seen[0] > 0.27 and changed(model, resumed.module) == {"0"}
    assert not changed(resumed.module, alma.defend(model, rows, **options).module)
    assert json.loads((tmp_path / "summary.json").read_text())["cost"]["latent_drift"] > 0


def test_half_precision_weights_are_tuned_and_keep_their_type():
    model = models.detector().bfloat16()
    tuned = alma.defend(model, torch.rand(32, 40), 0.05, steps=20, **FREE)
    assert tuned.module[0].weight.dtype == torch.bfloat16 and changed(model, tuned.module) == {"0"}
