"""Files and folders are recognised by what they hold."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from alma.errors import AlmaError
from alma.paper.zoo.recognition import is_trained_folder, read_model
from tests.zoo.support import assert_within, pictures

SAMPLE = Path(__file__).parent / "samples" / "format-1"

AUTHORS_KERNELS = {
    "encoder.0": (64, 3, 4, 4),
    **{f"encoder.{index}": (64, 64, 3, 3) for index in (2, 4, 6)},
    "encoder.8": (128, 64, 4, 4),
    "encoder.10": (256, 128, 4, 4),
    "encoder.12": (256, 256, 4, 4),
    "fc1": (256, 1024),
    "fc2": (256, 1024),
    "fc3": (1024, 256),
    "decoder.1": (1024, 256, 5, 5),
    "decoder.3": (256, 128, 5, 5),
    "decoder.5": (128, 64, 6, 6),
    **{f"decoder.{index}": (64, 64, 3, 3) for index in (7, 9, 11)},
    "decoder.13": (64, 3, 6, 6),
}


def test_folder_of_the_first_format_still_gives_its_output():
    expected = load_file(SAMPLE / "expected.safetensors")
    assert is_trained_folder(SAMPLE)
    assert_within(read_model(SAMPLE)(expected["input"]), expected["output"], 1e-5)


def test_authors_state_dict_loads_without_moving_the_generator(tmp_path):
    weights = {}
    for name, shape in AUTHORS_KERNELS.items():
        weights[f"{name}.weight"] = torch.zeros(1).expand(shape)
        weights[f"{name}.bias"] = torch.ones(shape[1 if name.startswith("decoder") else 0])
    torch.save(weights, tmp_path / "vae.torch")
    before = torch.get_rng_state()
    model = read_model(tmp_path / "vae.torch")
    assert torch.equal(torch.get_rng_state(), before)
    assert not model.training
    assert_within(model(pictures(1, side=64)), torch.ones(1, 3, 64, 64).sigmoid(), 1e-6)


@pytest.mark.parametrize("content", [{"weight": torch.ones(2)}, {"epoch": 1}])
def test_unknown_checkpoint_points_to_the_factory_form(content, tmp_path):
    torch.save(content, tmp_path / "other.pt")
    with pytest.raises(AlmaError, match=r"file\.py:factory --weights FILE"):
        read_model(tmp_path / "other.pt")


def test_absent_file_and_foreign_folders_are_refused(tmp_path):
    with pytest.raises(AlmaError, match="cannot be read"):
        read_model(tmp_path / "absent.pt")
    with pytest.raises(AlmaError, match="did not make it"):
        read_model(tmp_path)
    (tmp_path / "config.json").write_text('{"_class_name": "AutoencoderKL"}')
    assert not is_trained_folder(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "Upgrade alma"),
        ({"family": "gan"}, "no family 'gan'"),
        ({"config": {"depth": 3}}, "does not describe a model"),
        ({"config": {"input_shape": [3, 8, 8]}}, "do not fit the model"),
    ],
)
def test_altered_description_is_explained(change, message, tmp_path):
    description = shutil.copytree(SAMPLE, tmp_path / "model") / "config.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | change))
    assert is_trained_folder(description.parent)
    with pytest.raises(AlmaError, match=message):
        read_model(description.parent)
