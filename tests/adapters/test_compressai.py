"""The adapter against CompressAI itself."""

import pytest
import torch
from torch import nn
from torch.nn.functional import pad

import alma
from alma.loading.adapters import adapt
from alma.model.weights.checkpoints import load_weights
from tests.adapters.compressai_support import models

pytestmark = pytest.mark.filterwarnings("ignore")
_SIZES = {
    "FactorizedPrior": {"N": 8, "M": 12},
    "ScaleHyperprior": {"N": 8, "M": 12},
    "MeanScaleHyperprior": {"N": 8, "M": 12},
    "JointAutoregressiveHierarchicalPriors": {"N": 8, "M": 12},
    "Cheng2020Anchor": {"N": 12},
}


def codec_of(kind):
    codec = getattr(models(), kind)(**_SIZES[kind]).eval()
    with torch.no_grad():  # as initialised, every latent rounds to 0
        [m for m in codec.g_a.modules() if isinstance(m, nn.Conv2d)][-1].weight *= 100
    return codec


@torch.no_grad()
def through_the_coder(codec, image, margin):
    stream = codec.compress(pad(image, [margin] * 4))
    received = codec.decompress(stream["strings"], stream["shape"])["x_hat"]
    bits = 8 * sum(len(string) for part in stream["strings"] for string in part)
    return pad(received, [-margin] * 4), bits


@pytest.mark.slow
@pytest.mark.parametrize("kind", _SIZES)
def test_a_codec_is_scored_as_compress_and_decompress_run_it(kind, images):
    codec, image = codec_of(kind), images[:1]
    model = adapt(codec)
    result = alma.attack(model, image, steps=2, objective="output")
    assert not model.about.warnings
    assert any(blocker.operation == "round" and blocker.repaired for blocker in result.blockers)
    assert {"x_hat", "likelihoods"} <= model.run(image)[1].keys()
    bits = model.stream_bits(result.adversarial)
    codec.update()
    margin = 0 if kind == "FactorizedPrior" else 16  # its stride is 16, and the others' 64
    clean, _ = through_the_coder(codec, image, margin)
    attacked, real_bits = through_the_coder(codec, result.adversarial, margin)
    assert result.damage.item() == pytest.approx((attacked - clean).norm().item(), rel=1e-3)
    assert result.damage > 0 and bits.tolist() == [real_bits]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("saved_updated", "own_updated"), [(1, 0), (0, 1), (1, 1)])
def test_a_checkpoint_loads_with_or_without_its_tables(
    saved_updated, own_updated, nested, tmp_path
):
    saved, own = codec_of("FactorizedPrior"), codec_of("FactorizedPrior")
    saved.entropy_bottleneck.quantiles.data *= 2  # which makes its tables wider
    for codec, updated in ((saved, saved_updated), (own, own_updated)):
        if updated:
            codec.update()
    if nested:
        saved, own = nn.Sequential(saved), nn.Sequential(own)
    torch.save({"state_dict": saved.state_dict()}, tmp_path / "codec.pth.tar")
    load_weights(own, tmp_path / "codec.pth.tar")
    torch.testing.assert_close(own.state_dict(), saved.state_dict())
