"""Defences: that they help against a fresh attack, cost what was allowed, and can be stored."""

import shutil
import subprocess
import sys
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import alma
from alma import demo
from alma.defence import training
from alma.defence.filters import Filter, Place
from alma.defence.purification import Purified
from alma.paper.zoo.families import build
from tests import models
from tests.support import MODELS, ROOT, damage_of, summary_of

pytestmark = pytest.mark.filterwarnings("ignore:The defence")

EPS = 8 / 255


@pytest.fixture(scope="module")
def squares():
    return demo.crops(320).take(range(320))


def psnr(model, images):
    with torch.no_grad():
        return -10 * (model(images) - images).square().mean().log10()


@pytest.mark.parametrize(
    ("dimensions", "shape"),
    [(2, (2, 5, 4, 4)), (1, (2, 5, 9)), (0, (2, 5)), (0, (2, 7, 5)), (0, (2, 300))],
)
def test_a_filter_starts_as_the_identity_on_maps_signals_vectors_and_tokens(dimensions, shape):
    values = torch.randn(shape)
    place = Place("layer", dimensions, shape[1 if dimensions else -1], 0.3, 2.0)
    assert torch.equal(Filter(place)(values), values)


@pytest.mark.slow
def test_a_fresh_attack_does_less_damage_and_the_base_is_untouched(vae, squares, crops):
    unseen = crops[1::8]
    weights = {name: value.clone() for name, value in vae.state_dict().items()}
    outputs, random_state = vae(unseen), torch.get_rng_state()
    defended = alma.defend(vae, squares, EPS, steps=80)
    assert torch.equal(random_state, torch.get_rng_state())
    before, after = (
        alma.attack(m, unseen, EPS, effort="quick").mean_damage for m in (vae, defended)
    )
    assert isinstance(defended, alma.Autoencoder) and after < 0.8 * before
    assert psnr(vae, unseen) - psnr(defended, unseen) <= 0.5
    for model in (vae, defended.module.base):
        assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
        assert not any(m._forward_pre_hooks or m._forward_hooks for m in model.modules())
    assert torch.equal(vae(unseen), outputs)


@pytest.mark.slow
def test_filters_that_cost_too_much_are_weakened_until_the_limit_holds():
    # This model is perfect on its data, and only blunting it helps against the perturbation.
    basis = torch.linalg.qr(torch.randn(12, 12)).Q
    encoder, decoder = nn.Linear(12, 3, bias=False), nn.Linear(3, 12, bias=False)
    encoder.weight.data, decoder.weight.data = basis[:3].clone(), basis[:3].T.clone()
    model = alma.Autoencoder(encoder, decoder, value_range=None)
    rows = torch.randn(4000, 3) @ basis[:3] + 0.1 * torch.randn(4000, 12)
    options = {"method": "paper", "perturbations": 3 * basis[0], "steps": 150}
    free, held = (
        alma.defend(model, rows[:2000], 3, max_psnr_drop=db, **options) for db in (50, 0.5)
    )
    drops = [psnr(model, rows[2000:]) - psnr(defended, rows[2000:]) for defended in (free, held)]
    assert drops[0] > 2 and 0.1 < drops[1] <= 0.5


def test_places_are_the_input_and_the_worst_conditioned_or_the_users(vae, crops):
    layers = [x for x in alma.conditioning(vae, crops).layers if x.kappa > 1]
    worst = {x.name for x in sorted(layers[1:], key=lambda x: -x.kappa)[:3]}
    assert {p.layer for p in alma.defend(vae, crops, steps=1).places} == worst | {layers[0].name}
    assert [p.layer for p in alma.defend(vae, crops, steps=1, places="fc3").places] == ["fc3"]
    with pytest.raises(alma.AlmaError, match="No filter can go before 'fc9'"):
        alma.defend(vae, crops, places=["fc9"])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["vq-vae", "nvae", "diffae"])
def test_every_family_can_be_defended(crops, family):
    model = build(family, "small", (3, 8, 8)).eval()
    defended = alma.defend(model, crops[:16, :, :8, :8], steps=2, max_psnr_drop=20)
    assert any(inserted.second.weight.any() for inserted in defended.module.filters)
    assert alma.attack(defended, crops[:2, :, :8, :8], steps=2).damage.isfinite().all()


def test_hmc_samples_the_exact_posterior_of_a_linear_gaussian_model():
    # With x = 2z + noise, both standard normal, z given x has mean 2x/5 and variance 1/5.
    encoder, decoder = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    nn.init.constant_(encoder.weight, 0.4), nn.init.constant_(decoder.weight, 2)
    purified = Purified(alma.Autoencoder(encoder, decoder, value_range=None), "encoder")
    purified.step_size.fill_(0.17)
    with torch.no_grad():
        codes = purified(torch.full((4000, 1), 3.0)) / 2
    assert (codes.mean().item(), codes.var().item()) == pytest.approx((1.2, 0.2), abs=0.025)


@pytest.mark.slow
def test_the_attack_adapts_to_hmc(vae, crops, images):
    defended = alma.defend(vae, crops, method="hmc")
    assert not alma.attack(defended, images[:2], 0).damage.any()
    result = alma.attack(defended, images[:2], EPS, steps=6)
    assert result.mean_damage > 3 * result.noise_damage.mean()
    assert all(blocker.repaired for blocker in result.blockers)


@pytest.mark.slow
def test_a_saved_defence_gives_the_same_outputs_in_a_new_process(crops, tmp_path):
    defended = alma.defend(alma.load(f"{MODELS}:Altered"), crops, steps=5, max_psnr_drop=20)
    defended.save(tmp_path / "saved")
    save_file({"x": crops}, tmp_path / "x")
    program = (
        "import alma, safetensors.torch as st;"
        "st.save_file({'y': alma.load('saved', run_code=True)(st.load_file('x')['x'])}, 'y')"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=120)
    assert torch.equal(load_file(tmp_path / "y")["y"], defended(crops))
    assert not torch.equal(defended(crops), models.Altered()(crops))
    changed = models.Altered()
    changed.vae.fc1.bias.data[0] += 1e-3
    for base, difference in ((changed, "other weights"), (models.codec(), "other outputs")):
        with pytest.raises(alma.AlmaError, match=difference):
            alma.load(tmp_path / "saved", base=base)


def test_a_base_built_in_python_must_be_given_again(tmp_path):
    model = alma.Autoencoder(
        nn.Sequential(OrderedDict(a=nn.Linear(9, 3), b=nn.Linear(3, 9))), value_range=None
    )
    rows = torch.randn(64, 9)
    defended = alma.defend(model, rows, 0.5, steps=20)
    defended.save(tmp_path)
    with pytest.raises(alma.AlmaError, match="base=model"):
        alma.load(tmp_path)
    assert torch.equal(alma.load(tmp_path, base=model.module)(rows), defended(rows))


@pytest.mark.slow
def test_interrupted_training_resumes_to_the_same_filters(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_SECONDS_BETWEEN_SAVES", 0)
    model, rows, seen = models.detector(), torch.rand(32, 40), []
    options = {"eps": 0.05, "steps": 20, "effort": "quick"}

    def interrupt(done):
        if done > 0.3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        alma.defend(model, rows, out=tmp_path, progress=interrupt, **options)
    with pytest.raises(alma.AlmaError, match="no finished model"):
        alma.load(tmp_path)
    resumed = alma.defend(model, rows, out=tmp_path, progress=seen.append, **options)
    assert seen[0] > 0.27 and torch.equal(resumed(rows), alma.defend(model, rows, **options)(rows))


@pytest.mark.slow
def test_the_report_leads_with_the_fresh_attack_and_says_when_it_does_not_help(
    cli, photos, vae, tmp_path
):
    out = tmp_path / "defended"
    code, said, _ = cli(
        "defend", demo.MODEL, photos, "--steps", 1, "--effort", "quick", "--out", out
    )
    assert code == 0 and said.startswith("The defence does not help: a fresh attack at 8/255")
    summary, shown = summary_of(out), load_file(out / "examples.safetensors")
    for side, model in (("before", vae), ("after", alma.load(out))):
        damage = damage_of(model, shown[f"{side}.original"], shown[f"{side}.attacked"])
        assert summary["fresh"][side] == pytest.approx(damage.mean().item(), rel=1e-4)
    assert cli("audit", out, photos, "--steps", 2, "--out", tmp_path / "run")[0] == 0


def test_the_kept_defence_of_format_1_still_loads(tmp_path):
    sample = shutil.copytree(ROOT / "tests/samples/defend-format-1", tmp_path / "sample")
    shown = load_file(sample / "examples.safetensors")
    defended = alma.load(sample, base=ROOT / "tests/zoo/samples/format-1")
    torch.testing.assert_close(defended(shown["after.attacked"]), shown["after.attacked_output"])


class Shifted(nn.Sequential):
    """Takes an argument, and has a state that is no tensor."""

    def forward(self, rows, shift):
        return super().forward(rows) + shift

    def get_extra_state(self):
        return {"version": 1}


def shifted(shift):
    module = Shifted(nn.Linear(6, 2), nn.Linear(2, 6))
    return alma.Autoencoder(module, value_range=None, arguments={"shift": shift})


def test_a_defended_model_is_given_its_bases_arguments():
    rows, shifts = torch.randn(16, 6), torch.arange(16.0)[:, None]
    model = shifted(shifts)
    torch.testing.assert_close(
        alma.defend(model, rows, 0.1, steps=1)(rows), model(rows), rtol=0, atol=0.01
    )
    with pytest.raises(alma.AlmaError, match="HMC cannot give each input"):
        alma.defend(model, rows, 0.1, method="hmc")
    assert alma.defend(shifted(50), rows + 50, 0.1, method="hmc")(rows + 50).mean() > 45


def test_what_is_known_of_the_base_holds_for_its_defence_and_for_a_saved_one(tmp_path):
    known = {"sample_rate": 8000, "audio_channels": 1}
    model = shifted(0).described(**known, warnings=["A weight is missing."])
    with pytest.warns(UserWarning, match="A weight is missing"):
        defended = alma.defend(model, torch.randn(16, 6), 0.1, steps=1)
    defended.save(tmp_path)
    for found in (defended, alma.load(tmp_path, base=model.described(warnings=()))):
        assert known.items() <= vars(found.about).items()
        assert "A weight is missing." in found.about.warnings
