"""Pictures at their own size, and the copies that stand in for them."""

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms
from torch import nn

import alma
from alma.data import DataOptions, open_samples
from alma.data.image.copies import copy_names, png_of
from alma.data.image.pixels import decode, read_picture
from alma.loading.fit_data import samples_for
from tests.support import MODELS, damages_in, save_pictures

SHAPES = [(3, 9, 13), (3, 20, 7), (3, 9, 13)]


@pytest.fixture
def pictures():
    return [torch.randint(256, shape) / 255 for shape in SHAPES]


@pytest.mark.parametrize("options", [{"size": "own"}, {"mixed_sizes": True}])
def test_files_and_lists_keep_each_size(tmp_path, pictures, options):
    folder = save_pictures(pictures, tmp_path)
    for source in (pictures, [Image.open(path) for path in sorted(folder.iterdir())], folder):
        samples = open_samples(source, DataOptions(**options))
        assert samples.mixed and [samples.shape_of(i) for i in range(3)] == SHAPES
        assert all(map(torch.equal, samples.take([0, 2]), pictures[::2]))
        assert torch.equal(samples.take([1])[0], pictures[1])
        with pytest.raises(alma.AlmaError, match=r"differ in size.*--size"):
            samples.take([0, 1])
        assert samples.subset([1, 0]).shape == SHAPES[1] and not samples.subset([0, 2]).mixed
    assert samples.subset([1]).path_of(0) == folder / "001.png"


def test_a_model_of_known_size_resizes_files_unless_told_not_to(tmp_path, pictures):
    model = alma.Autoencoder(nn.Conv2d(3, 3, 1)).described(input_shape=(3, 8, 8))
    folder = save_pictures(pictures, tmp_path)
    fitted = samples_for(model, folder, DataOptions(mixed_sizes=True))
    assert fitted.shape == (3, 8, 8) and not fitted.mixed
    assert samples_for(model, folder, DataOptions(size="own")).shape_of(1) == SHAPES[1]


def test_the_channels_are_found_though_the_model_needs_padding(tmp_path, pictures):
    grey = nn.Sequential(nn.PixelUnshuffle(4), nn.Conv2d(16, 16, 1), nn.PixelShuffle(4))
    folder = save_pictures(pictures, tmp_path)
    samples = samples_for(alma.Autoencoder(grey), folder, DataOptions(size="own"))
    assert samples.shape_of(1) == samples.take([1]).shape[1:] == (1, 20, 7)


def write_copy(path, attacked, source):
    path.write_bytes(png_of(attacked[0], read_picture(source)))


def test_a_copy_is_exact_upright_and_keeps_the_profile(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (12, 5)).save(tmp_path / "a.jpg", exif=exif, icc_profile=profile)
    attacked = torch.randint(256, decode(tmp_path / "a.jpg").shape) / 255
    write_copy(tmp_path / "a.png", attacked, tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.png") as copy:
        assert copy.size == (5, 12) and not copy.getexif() and copy.info["icc_profile"] == profile
    assert torch.equal(decode(tmp_path / "a.png"), attacked)


def test_a_copy_of_sixteen_bit_grey_has_sixteen_bits(tmp_path):
    Image.fromarray(np.array([[1000, 30001]], np.uint16)).save(tmp_path / "a.tif")
    write_copy(tmp_path / "a.png", decode(tmp_path / "a.tif") + 1 / 255, tmp_path / "a.tif")
    assert np.array(Image.open(tmp_path / "a.png")).tolist() == [[1257, 30258]]
    assert not {"srgb", "gamma"} & Image.open(tmp_path / "a.png").info.keys()


def test_a_copy_of_sixteen_bit_colour_has_sixteen_bits_its_alpha_and_its_credits(tmp_path):
    stored = np.uint16([[[1000, 30001, 7, 65535], [5, 6, 7, 300]]])
    tags = {"extratags": [(315, "s", 0, "Ada", False)], "resolution": (300, 300)}
    how = {"photometric": "rgb", "extrasamples": ["unassalpha"], "resolutionunit": "inch"}
    tifffile.imwrite(tmp_path / "a.tif", stored, **how, **tags)
    write_copy(tmp_path / "a.png", decode(tmp_path / "a.tif") + 1 / 255, tmp_path / "a.tif")
    copy = read_picture(tmp_path / "a.png")
    stored[0, 0, :3] += 257
    assert ((copy.with_alpha * 65535).round() == stored).all() and copy.credits["Artist"] == "Ada"
    assert Image.open(tmp_path / "a.png").info["dpi"] == pytest.approx((300, 300), abs=0.1)


@pytest.mark.slow
def test_protected_copies_keep_transparency_and_credits_and_lose_the_place(cli, tmp_path):
    folder, random = tmp_path / "photos", np.random.default_rng(0)
    folder.mkdir()
    logo = random.integers(20, 230, (12, 16, 4), np.uint8)
    logo[..., 3] = np.repeat([0, 128, 255, 255], 4)
    Image.fromarray(logo).save(folder / "logo.png")
    exif = Image.Exif()
    exif[0x013B], exif[0x8298], exif[0x0112] = "Zoë".encode(), "(c) 2024", 6
    exif.get_ifd(0x8825)[2] = (48.0, 51.0, 30.0)
    Image.fromarray(logo[..., :3]).save(folder / "photo.jpg", exif=exif, dpi=(300, 150))
    options = ("--size", "own", "--steps", 10, "--out", tmp_path / "run")
    assert cli("attack", f"{MODELS}:convolutional", folder, *options)[0] == 0
    copies = tmp_path / "run" / "copies" / "00"
    change = np.array(Image.open(copies / "logo.png")).astype(int) - logo
    assert abs(change).max() == 8 and not change[..., 3].any() and not change[:, :8].any()
    model, clean = alma.load(f"{MODELS}:convolutional"), decode(folder / "logo.png")
    real = (model(decode(copies / "logo.png")) - model(clean)).norm().item()
    assert damages_in(tmp_path / "run")[0] == pytest.approx(real, rel=1e-4)
    with Image.open(copies / "photo.png") as copy:
        assert copy.info["dpi"] == pytest.approx((150, 300), abs=0.1)
        assert set(copy.getexif()) == {0x013B, 0x8298} and copy.getexif()[0x8298] == "(c) 2024"
        assert copy.info["Author"] == "Zoë"


def test_copies_keep_their_names_and_never_share_one(tmp_path):
    (tmp_path / "d").mkdir()
    for name in ("a.jpg", "a.png", "b.v2.JPG", "d/a.webp"):
        Image.new("RGB", (2, 2)).save(tmp_path / name)
    names = copy_names(open_samples(tmp_path, DataOptions()))
    assert names == ["a.jpg.png", "a.png", "b.v2.png", "d/a.png"]
    assert copy_names(open_samples(torch.ones(1, 3, 2, 2), DataOptions())) == ["000000.png"]


def test_training_asks_for_one_size(cli, tmp_path, pictures):
    folder = save_pictures(pictures, tmp_path / "photos")
    code, _, said = cli("train", folder, "--size", "own", "--out", tmp_path / "model")
    assert code == 2 and "--size 64" in said


def test_a_picture_with_no_opaque_pixel_gets_no_unchanged_copy(cli, tmp_path):
    Image.new("RGBA", (8, 8), (9, 9, 9, 254)).save(tmp_path / "veil.png")
    given = (f"{MODELS}:convolutional", tmp_path / "veil.png", "--size", "own")
    code, _, said = cli("attack", *given, "--out", tmp_path / "run")
    assert code == 2 and "veil.png has no opaque pixel" in said


def test_credits_that_are_only_in_xmp_are_kept(tmp_path):
    rights = (
        '<dc:rights><rdf:Alt><rdf:li xml:lang="x-default">A &amp; B</rdf:li></rdf:Alt></dc:rights>'
    )
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", xmp=rights.encode())
    write_copy(tmp_path / "a.png", decode(tmp_path / "a.jpg"), tmp_path / "a.jpg")
    assert Image.open(tmp_path / "a.png").info["Copyright"] == "A & B"
