import json

import pytest
import torch

import alma
from alma.loading.adapters import adapt
from tests.adapters.models import mae_model, pictures

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def assert_matches_library(model, mae, mean, std):
    """Where the library's own mask hides a patch, both must predict the same."""
    images = pictures()
    mean, std = (torch.tensor(values).reshape(-1, 1, 1) for values in (mean, std))
    torch.manual_seed(5)
    expected = mae((images - mean) / std)
    torch.manual_seed(5)
    found = mae.patchify((model(images) - mean) / std)
    hidden = expected.mask.bool()
    torch.testing.assert_close(found[hidden], expected.logits[hidden], atol=1e-4, rtol=1e-4)


def test_an_object_predicts_as_the_library_does_with_imagenet_statistics():
    mae = mae_model()
    assert_matches_library(adapt(mae), mae, *IMAGENET)


@pytest.mark.parametrize(
    ("preprocessor", "statistics"),
    [
        (None, IMAGENET),
        ({"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5] * 3}, ([0.1, 0.2, 0.3], [0.5])),
        ({"do_normalize": False, "image_mean": 0.5, "image_std": 0.5}, ([0.0], [1.0])),
    ],
)
def test_a_folder_takes_its_statistics_from_the_preprocessor(preprocessor, statistics, tmp_path):
    mae = mae_model()
    mae.save_pretrained(tmp_path)
    if preprocessor:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    assert_matches_library(alma.load(tmp_path), mae, *statistics)


@pytest.mark.parametrize("ratio", [0.75, 0.5, 0.3])
def test_no_patch_is_reconstructed_from_its_own_pixels(ratio):
    mae, images = mae_model(mask_ratio=ratio), pictures(1).requires_grad_()
    patches = mae.patchify(adapt(mae)(images))[0]
    for index, patch in enumerate(patches):
        (gradient,) = torch.autograd.grad(patch.sum(), images, retain_graph=True)
        assert gradient.any()
        assert not mae.patchify(gradient)[0, index].any()


def test_a_model_that_hides_nothing_gives_its_predictions():
    mae, images = mae_model(mask_ratio=0.0), pictures()
    mean, std = (torch.tensor(values).reshape(-1, 1, 1) for values in IMAGENET)
    expected = mae.unpatchify(mae((images - mean) / std).logits) * std + mean
    torch.testing.assert_close(adapt(mae)(images), expected, atol=1e-4, rtol=1e-4)


def test_a_perfect_predictor_of_normalised_patches_gives_the_image_back():
    mae = mae_model(norm_pix_loss=True)

    class Oracle(type(mae)):
        def forward(self, pixel_values, **options):
            returned = super().forward(pixel_values, **options)
            target = self.patchify(pixel_values)
            returned.logits = (target - target.mean(-1, True)) / target.std(-1, keepdim=True)
            return returned

    mae.__class__ = Oracle
    torch.testing.assert_close(adapt(mae)(pictures()), pictures(), atol=1e-4, rtol=0)


def test_plain_calls_draw_new_masks_but_an_attack_shares_them():
    model, images = adapt(mae_model()), pictures()
    assert not torch.allclose(model(images), model(images))
    assert not alma.attack(model, images, 0, steps=1).damage.any()


def test_damage_does_not_depend_on_the_batch():
    mae, images = mae_model(), pictures(3)
    one, three = (
        alma.attack(mae, images, steps=3, objective="alma", batch_size=size) for size in (1, 3)
    )
    torch.testing.assert_close(one.damage, three.damage, atol=0, rtol=0.02)


@pytest.mark.parametrize("normalised", [False, True])
def test_the_attack_beats_noise_and_only_the_mask_is_reported(normalised):
    result = alma.attack(mae_model(norm_pix_loss=normalised), pictures(), steps=30)
    assert [(b.kind, b.operation) for b in result.blockers] == [("random", "rand")]
    assert result.damage.mean() > 2 * result.noise_damage.mean()


def test_another_size_is_refused_with_the_right_one():
    with pytest.raises(alma.AlmaError, match="--size 16"):
        alma.attack(mae_model(), pictures(height=32, width=32))
