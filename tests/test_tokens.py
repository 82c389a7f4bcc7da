"""Codes are found unaided, and the score is the share of the model's own indices that change."""

import pytest
import torch
import vector_quantize_pytorch as vq
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import alma
from alma.goals import Tokens

CODEBOOK = 0.15 * torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
EDGES = torch.tensor([-0.4, -0.2, -0.05, 0.1, 0.3])


class Tokeniser(nn.Module):
    """`quantise` takes inputs × positions × 4, and returns that and the indices."""

    def __init__(self, quantise, channels_first=False):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 8, 4, 2, 1), nn.Conv2d(8, 4, 4, 4)
        self.quantise, self.channels_first = quantise, channels_first
        self.decoder = nn.ConvTranspose2d(4, 3, 8, 8)

    def codes(self, images):
        hidden = self.first(4 * images - 2)
        latent = self.last(torch.where(hidden > 0, hidden, 0.2 * hidden))  # a test, but no code
        if self.channels_first:
            quantised, indices = self.quantise(latent)[:2]
            return quantised, indices.reshape(len(images), -1, 16).mT
        quantised, indices = self.quantise(latent.flatten(2).mT)[:2]
        return quantised.mT.reshape(latent.shape), indices.reshape(len(images), 16, -1)

    def forward(self, images):
        return self.decoder(self.codes(images)[0]).sigmoid()


def distances(z):
    return torch.cdist(z.reshape(-1, 4), CODEBOOK)


def looked_up(pick):
    def quantise(z):
        indices = pick(distances(z))
        return z + (CODEBOOK[indices].reshape(z.shape) - z).detach(), indices

    return quantise


def by_equality(z):
    chosen = distances(z) == distances(z).amin(1, keepdim=True)
    return (chosen.float() @ CODEBOOK).reshape(z.shape), chosen.float().argmax(1)


def elementwise(code):
    return lambda z: (code(z).float(), code(z))


QUANTISERS = {
    "plain": lambda: Tokeniser(vq.VectorQuantize(4, 32)),
    "cosine": lambda: Tokeniser(vq.VectorQuantize(4, 32, use_cosine_sim=True)),
    "two heads": lambda: Tokeniser(vq.VectorQuantize(4, 16, codebook_dim=2, heads=2)),
    "residual": lambda: Tokeniser(vq.ResidualVQ(dim=4, num_quantizers=3, codebook_size=8)),
    "finite scalar": lambda: Tokeniser(vq.FSQ([5, 5, 4, 3])),
    "finite scalar, as a picture": lambda: Tokeniser(vq.FSQ([5, 5, 4, 3]), True),
    "residual finite scalar": lambda: Tokeniser(vq.ResidualFSQ(levels=[3] * 4, num_quantizers=2)),
    "look-up free": lambda: Tokeniser(vq.LFQ(dim=4, codebook_size=16)),
    "argmin": lambda: Tokeniser(looked_up(lambda d: d.argmin(1))),
    "top-1": lambda: Tokeniser(looked_up(lambda d: d.topk(1, largest=False).indices)),
    "max, no gradient": lambda: Tokeniser(looked_up(lambda d: (-d.detach()).max(-1)[1])),
    "softmax": lambda: Tokeniser(looked_up(lambda d: F.softmax(-d, -1).argmax(-1))),
    "equality": lambda: Tokeniser(by_equality),
    "round": lambda: Tokeniser(elementwise(lambda z: (2 * z).round_()), True),
    "cast": lambda: Tokeniser(elementwise(lambda z: (3 * z).long()), True),
    "sign": lambda: Tokeniser(elementwise(torch.sign), True),
    **{
        name: lambda code=code: Tokeniser(elementwise(code), True)
        for name, code in {
            "greater_equal": lambda z: torch.greater_equal(z, 0),
            "less_equal": lambda z: z.less_equal(0),
            "fix": lambda z: torch.fix(3 * z),
            "copysign": lambda z: torch.ones_like(z).copysign(z),
            "bucketize": lambda z: torch.bucketize(z.contiguous(), EDGES),
            "searchsorted": lambda z: torch.searchsorted(EDGES, z.contiguous(), right=True),
            "fake quantiser": lambda z: torch.fake_quantize_per_tensor_affine(z, 0.4, 1, 0, 2),
            "fake quantiser by channel": lambda z: torch.fake_quantize_per_channel_affine(
                z, torch.full((4,), 0.4), torch.ones(4, dtype=torch.int32), 1, 0, 2
            ),
            "frac": lambda z: 3 * z - (3 * z).frac(),
            "remainder": lambda z: z - z % 0.5,
        }.items()
    },
}


def flipped(model, images, attacked):
    with torch.no_grad():
        return (
            ((model.codes(attacked)[1].float() - model.codes(images)[1].float()).abs() > 1e-4)
            .any(-1)
            .float()
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTISERS)
def test_a_position_counts_once_in_every_kind_of_quantiser(images, name):
    model = QUANTISERS[name]().eval()
    result = alma.attack(model, images, 3 / 255, goal=Tokens(), steps=20)
    torch.testing.assert_close(result.score, flipped(model, images, result.adversarial).mean(1))
    assert not result.clean_score.any()
    assert result.score.mean() > 2 * result.noise_score.mean() + 0.1


def test_a_quantiser_beside_a_skip_connection_is_found_by_name(images):
    class Skipping(Tokeniser):
        def forward(self, images):
            return images + 0.1 * super().forward(images)

    model = Skipping(vq.FSQ([5, 5, 4, 3])).eval()
    with pytest.raises(alma.AlmaError, match="tokens:NAME"):
        alma.attack(model, images, goal="tokens")
    result = alma.attack(model, images, 3 / 255, goal="tokens:quantise", steps=20)
    torch.testing.assert_close(result.score, flipped(model, images, result.adversarial).mean(1))


@pytest.mark.slow
@pytest.mark.parametrize("universal", [False, True])
def test_an_audit_shows_where_the_tokens_flipped(images, tmp_path, universal):
    model = QUANTISERS["finite scalar"]().eval()
    audit = alma.audit(
        model, images, 3 / 255, goal="tokens", universal=universal, steps=40, out=tmp_path
    )
    shown = load_file(tmp_path / "examples.safetensors")
    wanted = flipped(model, shown["original"], shown["attacked"]).reshape(-1, 1, 4, 4)
    assert torch.equal(shown["flipped"][..., ::8, ::8], wanted) and wanted.any()
    assert next(c for c in audit.results[0].checks if c.name == "gradient").passed
