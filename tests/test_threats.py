"""Whatever the mix of a threat's keywords, results are legal, and limits cost no strength."""

import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import alma
from alma.goals import Damage, FalseAlarm, Hide
from tests.support import save_pictures

COLUMNS = 5


def per_column(*values):
    lists = st.lists(st.sampled_from(values), min_size=COLUMNS, max_size=COLUMNS)
    return st.none() | lists.map(lambda chosen: torch.tensor(chosen, dtype=torch.float64))


@pytest.mark.slow
@settings(max_examples=40)
@given(
    eps=st.sampled_from([0.07, 0.6, 3.0, math.inf]),
    norm=st.sampled_from(["linf", "l2"]),
    tolerance=per_column(0, 0.3, 1, 2),
    high=per_column(0, 0.4, 2),
    increment=per_column(0, 0.05, 1),
    max_changed=st.sampled_from([None, 1, 3]),
    goal=st.sampled_from([Damage(threshold=0.1), Hide(0.9), FalseAlarm(1.2)]),
    way=st.sampled_from([{}, {"universal": True}, {"smallest": True}]),
    window=st.sampled_from([(), (3,)]),
)
def test_every_result_is_legal(
    eps, norm, tolerance, high, increment, max_changed, goal, way, window
):
    torch.manual_seed(1)
    layers = nn.Sequential(nn.Linear(COLUMNS, 3), nn.Tanh(), nn.Linear(3, COLUMNS))
    model, rows = alma.Autoencoder(layers, value_range=None), torch.randn(6, *window, COLUMNS)
    bounds = None if high is None else (-high - 0.1, high)
    limits = {"tolerance": tolerance, "bounds": bounds, "increment": increment, "norm": norm}
    try:
        result = alma.attack(
            model, rows, eps, goal=goal, max_changed=max_changed, steps=10, **limits, **way
        )
    except alma.AlmaError as error:
        assert "No value can move" in str(error) or (math.isinf(eps) and bounds is None)
        return
    attacked, clean = result.adversarial.double(), rows.double()
    change = attacked - clean
    share = torch.ones(COLUMNS) if tolerance is None else tolerance
    assert not change[..., share == 0].any()
    size = (change / share.where(share > 0, 1)).flatten(1).norm(2 if norm == "l2" else math.inf, 1)
    assert (size <= eps * (1 + 1e-12)).all()
    if bounds:
        assert (clean.minimum(bounds[0]) <= attacked).all() and (
            attacked <= clean.maximum(high)
        ).all()
    if increment is not None:
        counts = (change / increment)[..., increment > 0]
        assert ((counts - counts.round()).abs() < 1e-4).all()
    assert (change.reshape(6, -1, COLUMNS).any(1).sum(1) <= (max_changed or COLUMNS)).all()
    if "smallest" in way:
        assert torch.equal(result.radius.isfinite(), result.succeeded)
        assert (size <= result.radius * (1 + 1e-6)).all()


def test_the_search_picks_the_columns_that_matter():
    model = nn.Linear(8, 8, bias=False)
    model.weight.data = torch.diag(torch.tensor([1.0, 5, 1, 1, 4, 1, 1, 3]))
    raw = alma.Autoencoder(model, value_range=None)
    result = alma.attack(raw, torch.randn(3, 8), 0.5, max_changed=2, effort="quick")
    assert result.perturbation.nonzero()[:, 1].tolist() == [1, 4] * 3
    assert result.damage.tolist() == pytest.approx([0.5 * math.hypot(5, 4)] * 3, rel=1e-5)


def test_a_mask_keeps_its_black_region_untouched(vae, images, tmp_path):
    mask = torch.ones(1, 1, 50, 50)
    mask[..., :24] = 0  # 15.36 of the input's 32 pixels
    file = save_pictures(mask, tmp_path) / "000.png"
    moved = alma.attack(vae, images, tolerance=file, steps=5).perturbation
    assert not moved[..., :16].any() and (moved[..., 18:] != 0).float().mean() > 0.9


def by_pillow(images, quality):
    files = [io.BytesIO() for _ in images]
    for image, file in zip((images * 255).round().byte(), files, strict=True):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(file, "JPEG", quality=quality)
    pixels = np.stack([np.asarray(Image.open(file)) for file in files])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def darker_in_numpy(images):
    return torch.from_numpy(images.numpy() ** 1.5)


@pytest.mark.parametrize(
    ("through", "passed"),
    [
        ("jpeg:60", lambda x: by_pillow(x, 60)),
        (darker_in_numpy, darker_in_numpy),
        (lambda x: 1 - x.flip(-1), lambda x: 1 - x.flip(-1)),
        ([darker_in_numpy, "jpeg:90"], lambda x: by_pillow(x**1.5, 90)),
    ],
)
def test_both_inputs_really_pass_through(vae, images, through, passed):
    result = alma.attack(vae, images, through=through, steps=20)
    with torch.no_grad():
        damage = (vae(passed(result.adversarial)) - vae(passed(images))).flatten(1).norm(dim=1)
    torch.testing.assert_close(result.score, damage, rtol=1e-4, atol=1e-5)
    assert result.mean_damage > 3 * result.noise_damage.mean()


def test_resizing_removes_what_the_smaller_size_cannot_hold(images):
    plain, resized = (
        alma.attack(nn.Identity(), images, through=t, steps=20) for t in (None, "resize:0.25")
    )
    assert (resized.noise_damage < 0.3 * plain.noise_damage).all()
    assert (resized.damage > 0.85 * plain.damage).all()  # a shift of brightness survives


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": 0}, "No value can move"),
        ({"increment": 0.1}, "No value can move"),
        ({"tolerance": torch.ones(7)}, "broadcasts against one input"),
        ({"tolerance": -1}, "0 or more"),
        ({"tolerance": "absent.png"}, "mask"),
        ({"bounds": (1, 0)}, "low bound"),
        ({"max_changed": 0}, "max_changed"),
        ({"smallest": True}, "threshold"),
        ({"through": "jpeg:0"}, "1 to 100"),
        ({"through": lambda x: x[:, :1]}, "same shape"),
    ],
)
def test_a_threat_that_cannot_work_is_refused(vae, images, options, message):
    with pytest.raises(alma.AlmaError, match=message):
        alma.attack(vae, images, **options)
