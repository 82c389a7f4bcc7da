"""Ranges, sizes and per-input arguments, which are checked against the data."""

import re
import subprocess

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import avg_pool2d, mse_loss

import alma
from alma.api.jobs import job_for
from alma.data import DataOptions, open_samples
from alma.loading.fit_data import samples_for
from alma.loading.fit_model import for_any_size
from tests.adapters.models import diffusers_model
from tests.support import Wrapped, damage_of, damages_in, save_pictures, summary_of
from tests.test_long_runs import ONE_THREAD, TWO_WORKERS

pytestmark = pytest.mark.usefixtures("undrawn")

_IN_OTHER_UNITS = """
import torch, alma
from alma import demo
class make(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.vae = alma.load(demo.MODEL).module
    def forward(self, x):
        centre, width = (torch.tensor(values).reshape(-1, 1, 1) for values in {})
        return (self.vae(x * width + centre) - centre) / width
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("units", "flags"),
    [
        ((0.5, 0.5), "--value-range -1,1"),
        ((0.0, 1 / 255), "--value-range 0,255"),
        (((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), "--value-range 0,1 --mean 0.485"),
    ],
)
def test_a_wrong_range_is_reported_with_the_flag_that_mends_it(
    units, flags, cli, photos, vae, tmp_path
):
    (tmp_path / "model.py").write_text(_IN_OTHER_UNITS.format(units))
    run, model = tmp_path / "run", tmp_path / "model.py:make"
    command = ("audit", model, photos, "--steps", 1, "--limit", 4, "--out", run, "--overwrite")
    said = re.search(r"far better with (.*?): ", cli(*command)[1])[1]
    assert said.startswith(flags) and said in (run / "report.html").read_text()
    assert said in cli("conditioning", model, photos)[2]
    cli(*command, *said.split())
    mended = summary_of(run)
    images = open_samples(photos, DataOptions()).take(range(4))
    assert not mended["warnings"]
    assert mended["clean_psnr"] == pytest.approx(-10 * mse_loss(vae(images), images).log10().item())


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0.55, 1), (0, 0.3)])
def test_the_right_range_is_not_doubted_on_bright_or_dark_pictures(vae, crops, low, high):
    assert not job_for(vae, low + (high - low) * crops, 0, {}).model.about.warnings


def test_a_poor_fit_in_an_assumed_range_is_doubted_until_the_range_is_named(crops):
    model = Wrapped(nn.Identity(), lambda inner, x: 0.7 * inner(x))
    doubted = alma.audit(model, crops[::8], steps=40).summary
    (failed,) = [check for check in doubted.headline.checks if not check.passed]
    assert "--value-range 0,1" in failed.detail and "-1,1" in doubted.warnings[0]
    named = alma.Autoencoder(model, value_range=(0.0, 1.0))
    assert alma.audit(named, crops[::8], steps=40).summary.trusted


def test_logits_are_noticed(vae, images):
    logits = Wrapped(vae, lambda inner, x: inner(x).logit(1e-3))
    with pytest.warns(UserWarning, match="end its forward with torch.sigmoid"):
        alma.attack(logits, images, steps=1)
    assert not job_for(nn.Sequential(logits, nn.Sigmoid()), images, 0, {}).model.about.warnings


@pytest.mark.slow
@pytest.mark.parametrize("low", [0, -1])
def test_a_diffusers_model_is_audited_in_the_range_that_it_was_trained_in(low, crops):
    """aMUSEd's VQModel is trained in [0, 1], and Kandinsky's in [-1, 1]."""
    vae = diffusers_model("VQModel", num_vq_embeddings=256, mid_block_add_attention=False)
    small = avg_pool2d(crops[::4], 4)
    adam, batch = torch.optim.Adam(vae.parameters(), 0.01), small * (1 - low) + low
    for _ in range(60):
        adam.zero_grad()
        latents = vae.encode(batch).latents
        mse_loss(vae.decode(latents, force_not_quantize=True).sample, batch).backward()
        adam.step()
    vae.quantize.embedding.weight.data = (
        vae.encode(batch).latents.movedim(1, -1).reshape(-1, 3).data
    )
    result = alma.attack(vae, small, 0.05, steps=1)
    in_range = Wrapped(vae, lambda inner, x: (inner(x * (1 - low) + low).sample - low) / (1 - low))
    expected = damage_of(in_range, small, result.adversarial)
    assert expected.any()
    torch.testing.assert_close(result.damage.float(), expected, atol=1e-4, rtol=1e-3)


def test_fitting_costs_a_few_passes(vae, crops):
    calls = []
    vae.register_forward_pre_hook(lambda _, args: calls.append(len(args[0])))
    job_for(vae, crops, 0.03, {})
    assert len(calls) <= 5 and max(calls) == 2


@pytest.mark.slow
@given(
    strides=st.lists(st.sampled_from([2, 2, 3]), max_size=2),
    size=st.tuples(*[st.integers(1, 40)] * 2),
)
def test_a_convolutional_model_is_padded_no_further_than_it_needs(strides, size):
    down = [nn.Conv2d(3, 3, stride, stride) for stride in strides]
    up = [nn.ConvTranspose2d(3, 3, stride, stride) for stride in reversed(strides)]
    model, image = nn.Sequential(nn.Conv2d(3, 3, 1), *down, *up), torch.rand(1, 3, *size)
    fitted = for_any_size(alma.Autoencoder(model), open_samples(image, DataOptions(layout="nchw")))
    assert fitted.hints.multiple == np.prod(strides)
    extra = [-side % fitted.hints.multiple for side in size]
    margins = [(0, 0), (0, 0), *((total // 2, total - total // 2) for total in extra)]
    output = model(torch.from_numpy(np.pad(image.numpy(), margins, "edge")))
    expected = output[..., extra[0] // 2 :, extra[1] // 2 :][..., : size[0], : size[1]]
    torch.testing.assert_close(fitted(image), expected)


def test_a_model_of_one_size_takes_its_own_size_and_no_mixture(vae, images, tmp_path):
    save_pictures(images[:2], tmp_path)
    assert alma.attack(vae, tmp_path, steps=1, size="own").mean_damage > 0
    save_pictures(images[:1, :, :20], tmp_path, ["short.png"])
    with pytest.raises(alma.AlmaError, match="--size"):
        alma.attack(vae, tmp_path, steps=1, size="own")
    assert alma.attack(vae, tmp_path, steps=1, size=32).mean_damage > 0


_CONDITIONAL = """
import torch, alma
class Gain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.code = torch.nn.Identity()
    def forward(self, x, label):
        return self.code(x) * (1 + label).reshape(-1, 1, 1, 1)
labels = torch.tensor([3, 0, 6, 1, 4, 2, 5])
"""
_GREY = torch.full((7, 1, 4, 4), 0.5)
_OPTIMA = 0.1 * 4 * torch.tensor([4.0, 1, 7, 2, 5, 3, 6])  # eps · √16 · gain


@pytest.fixture
def conditional():
    exec(_CONDITIONAL, names := {})
    return names["Gain"](), names["labels"]


@pytest.mark.parametrize("options", [{"batch_size": 3}, {"batch_size": 1}, {"universal": True}])
def test_each_input_gets_its_own_label_as_the_error_says(conditional, options):
    model, labels = conditional
    with pytest.raises(alma.AlmaError, match="also takes label") as raised:
        alma.attack(model, _GREY, 0.1)
    remedy = re.search(r"alma\.Autoencoder\(.*\)", str(raised.value))[0]
    wrapped = eval(remedy, {"alma": alma, "model": model, "labels": labels})
    damage = alma.attack(wrapped, _GREY, 0.1, steps=10, **options).damage
    torch.testing.assert_close(damage.float(), _OPTIMA[-len(damage) :], rtol=1e-3, atol=0)


def test_labels_that_do_not_fit_are_named(conditional):
    model, labels = conditional
    for arguments, message in (
        ({"label": labels[:5]}, "5 rows, and the data 7"),
        ({"label": labels.repeat(2)}, "14 rows, and the data 7"),
        ({"label": labels, "lable": labels}, "no argument 'lable'"),
    ):
        with pytest.raises(alma.AlmaError, match=message):
            alma.attack(alma.Autoencoder(model, arguments=arguments), _GREY)


@pytest.mark.parametrize("reading", [{"crops": 7}, {"limit": 2, "skip_unreadable": True}])
def test_labels_are_never_matched_to_other_inputs_unseen(conditional, photos, reading):
    model, labels = conditional
    with pytest.raises(alma.AlmaError, match="an argument for each input"):
        samples_for(
            alma.Autoencoder(model, arguments={"label": labels}), photos, DataOptions(**reading)
        )


def test_other_labels_are_another_run(conditional, tmp_path):
    model, labels = conditional
    first, second = (alma.Autoencoder(model, arguments={"label": x}) for x in (labels, labels % 5))
    alma.audit(first, _GREY, 0.1, steps=2, out=tmp_path)
    with pytest.raises(alma.AlmaError, match="overwrite"):
        alma.audit(second, _GREY, 0.1, steps=2, out=tmp_path)


@pytest.mark.slow
def test_labels_travel_through_shards_and_workers(tmp_path):
    factory = 'def make(): return alma.Autoencoder(Gain(), arguments={"label": labels})'
    (tmp_path / "model.py").write_text(_CONDITIONAL + factory)
    np.save(tmp_path / "grey.npy", _GREY.numpy())
    options = "--layout nchw --eps 0.1 --steps 10 --batch-size 2 --out run"
    command = [*TWO_WORKERS, "audit", "model.py:make", "grey.npy", *options.split()]
    done = subprocess.run(command, cwd=tmp_path, env=ONE_THREAD, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(damages_in(tmp_path / "run"), _OPTIMA, rtol=1e-3, atol=0)
