"""Properties of NVAE that follow from mathematics, and its checkpoints' layout."""

import argparse

import pytest
import torch

from alma.errors import AlmaError
from alma.model.restore import seeded
from alma.paper.zoo.nvae.convolutions import NormalisedConv
from alma.paper.zoo.nvae.flows import Shift
from alma.paper.zoo.nvae.nvae import NVAE
from alma.paper.zoo.nvae.nvae_config import NVAEConfig
from alma.paper.zoo.nvae.pixel_distributions import LogisticMixture
from alma.paper.zoo.recognition import read_model
from tests.zoo.support import pictures


def test_kernel_length_is_set_by_its_own_parameter():
    convolution = NormalisedConv(2, 1, 1, bias=False)
    convolution.weight.data = torch.tensor([3.0, 4.0]).reshape(1, 2, 1, 1)
    convolution.log_weight_norm.data = torch.full((1, 1, 1, 1), 10.0).log()
    assert convolution(torch.ones(1, 2, 1, 1)).item() == pytest.approx(6 + 8, abs=1e-3)


@pytest.mark.parametrize("backwards", [False, True])
def test_flow_step_moves_the_latent_and_keeps_volume(backwards):
    with seeded(0):
        shift, latent = Shift(3, backwards=backwards).double(), torch.randn(1, 3, 3, 3).double()
    jacobian = torch.autograd.functional.jacobian(shift, latent).reshape(27, 27)
    assert (jacobian - torch.eye(27)).abs().max() > 0.01
    assert torch.linalg.det(jacobian).item() == pytest.approx(1, abs=1e-12)


def test_mixture_probabilities_of_all_colours_sum_to_one():
    colours = torch.cartesian_prod(*[torch.arange(8.0).double() / 7] * 3)[:, :, None, None]
    with seeded(0):
        parameters = torch.randn(1, 20, 1, 1).double().expand(512, -1, -1, -1)
    total = LogisticMixture(parameters, bits=3).log_likelihood(colours).exp().sum()
    assert total.item() == pytest.approx(1, abs=1e-4)


def test_checkpoint_with_the_published_mnist_topology_loads(tmp_path):
    config = NVAEConfig(
        (1, 16, 16), (2, 1), latent=2, flows=0, encoder_width=2, decoder_width=2, outer_blocks=2
    )
    original = NVAE(config).eval()
    args = argparse.Namespace(
        arch_instance="res_mbconv",
        num_latent_scales=2,
        num_groups_per_scale=2,
        ada_groups=True,
        num_latent_per_group=2,
        num_nf=0,
        num_channels_enc=2,
        num_channels_dec=2,
        num_cell_per_cond_enc=2,
        num_cell_per_cond_dec=2,
        num_preprocess_blocks=2,
        num_postprocess_blocks=2,
        num_preprocess_cells=2,
        num_postprocess_cells=2,
        use_se=True,
        res_dist=True,
        num_x_bits=8,
    )
    weights = {k: v for k, v in original.state_dict().items() if "num_batches" not in k}
    path, images = tmp_path / "checkpoint.pt", pictures(1, 1, 16)
    torch.save({"args": args, "state_dict": weights}, path, _use_new_zipfile_serialization=False)
    assert torch.equal(read_model(path)(images), original(images))


def test_weights_without_their_settings_are_refused(tmp_path):
    torch.save({"prior_ftr0": torch.ones(1), "stem.log_weight_norm": torch.ones(1)}, tmp_path / "w")
    with pytest.raises(AlmaError, match="without their settings"):
        read_model(tmp_path / "w")
