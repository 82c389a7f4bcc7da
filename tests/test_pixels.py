"""A picture is read as a viewer shows it, and what is not read is said."""

import re
import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader

import alma
from alma.data import DataOptions, open_samples
from alma.loading.fit_data import samples_for
from tests.support import notes_of

RAMP = np.arange(0, 256, 17, dtype=np.uint8).reshape(4, 4)
COLOUR = np.stack([RAMP, RAMP.T, 255 - RAMP], -1)


def read(source, **options):
    return open_samples(source, DataOptions(**options)).take([0])[0].numpy()


def left_out(source):
    return " ".join(
        note for note in notes_of(open_samples(source, DataOptions())) if "left out" in note
    )


def drawing(mode):
    black = Image.new(mode, (4, 4))
    if mode == "P":
        black = Image.fromarray(RAMP // 17).convert("P")
        black.putpalette([0, 0, 0] * 16)
        black.info["transparency"] = RAMP.tobytes()
    else:
        black.putalpha(Image.fromarray(RAMP))
    return black


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("RGBA", "png"),
        ("LA", "png"),
        ("P", "png"),
        ("RGBA", "webp"),
        ("RGBA", "tif"),
        ("LA", "tif"),
    ],
)
def test_a_drawing_in_the_alpha_channel_shows_over_white(tmp_path, mode, suffix):
    drawing(mode).save(tmp_path / f"a.{suffix}", lossless=True)
    for source in (tmp_path, [drawing(mode)]):
        assert np.allclose(read(source), 1 - RAMP / 255)


@pytest.mark.parametrize(
    ("picture", "name", "key"),
    [
        (np.uint8([[7, 0]]), "a.png", 7),
        (np.uint8([[7, 0]]), "a.gif", 7),
        (np.uint16([[700, 0]]), "a.png", 700),
        (np.uint8([[[1, 2, 3], [0, 0, 0]]]), "a.png", (1, 2, 3)),
    ],
)
def test_a_transparent_colour_is_white(tmp_path, picture, name, key):
    Image.fromarray(picture).save(tmp_path / name, transparency=key)
    assert (read(tmp_path) == [1, 0]).all()


def test_premultiplied_alpha_is_not_multiplied_again(tmp_path):
    stored = np.uint8([[[51, 0, 0, 102]]])
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", extrasamples=["assocalpha"])
    assert np.allclose(read(tmp_path).ravel(), [0.8, 0.6, 0.6], atol=1 / 255)


@pytest.mark.parametrize("mode", ["P", "CMYK", "YCbCr", "1", "L", "LA", "RGBA", "I;16", "F"])
def test_a_pillow_image_gives_the_pixels_of_its_file(tmp_path, mode):
    made = {"I;16": RAMP.astype(np.uint16) * 257, "F": RAMP.astype(np.float32) / 255}
    picture = Image.fromarray(made.get(mode, COLOUR)[:3]).convert(mode)
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.save(tmp_path / "a.tif", exif=exif, compression="tiff_lzw")
    shown = np.atleast_3d(picture.convert("RGB")) if mode not in made else RAMP[:3, :, None]
    upright = np.rot90(shown, -1).transpose(2, 0, 1) / 255
    with Image.open(tmp_path / "a.tif") as item:
        for source in (tmp_path, [(item, "label")]):
            assert np.allclose(read(source), upright, atol=2 / 255 if mode == "YCbCr" else 1e-6)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_pillow_images_get_the_channels_that_the_model_takes(channels):
    model = alma.Autoencoder(nn.Conv2d(channels, channels, 1))
    pixels = (
        samples_for(model, [drawing("RGBA").crop((0, 0, 2, 2))], DataOptions()).take([0])[0].numpy()
    )
    assert len(pixels) == channels
    assert np.allclose(pixels[-1], (RAMP if channels == 4 else 255 - RAMP)[:2, :2] / 255)


@pytest.mark.parametrize("collate", [list, lambda batch: tuple(zip(*batch, strict=True))])
def test_a_loader_that_does_not_stack_gives_every_picture(collate):
    pairs = [(torch.rand(3, 5 + number, 6), number) for number in range(3)]
    samples = open_samples(DataLoader(pairs, 2, collate_fn=collate), DataOptions(size="own"))
    assert len(samples) == 3 and all(torch.equal(samples.take([n])[0], x) for x, n in pairs)


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        (RAMP, RAMP / 255),
        (RAMP > 99, RAMP > 99),
        (RAMP.astype("<u2") * 257, RAMP / 255),
        (RAMP.astype("f4") / 255, RAMP / 255),
    ],
)
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_min_is_white(tmp_path, stored, shown, compression):
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="miniswhite", compression=compression)
    assert np.allclose(read(tmp_path), 1 - shown, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("i4", 0, 255),
        ("i4", -900, 10**6),
        ("u4", 0, 4 * 10**9),
        ("i2", -5, 5),
        ("i1", -5, 5),
        ("f4", 0, 255),
    ],
)
def test_a_range_that_cannot_be_known_is_asked_for(tmp_path, dtype, low, high):
    tifffile.imwrite(tmp_path / "a.tif", np.array([[low, (low + high) // 2, high]], dtype))
    with pytest.raises(alma.AlmaError, match="--pixel-range") as refusal:
        read(tmp_path)
    remedy = re.search(r"--pixel-range=(\S+)\.", str(refusal.value))[1]
    assert np.allclose(read(tmp_path, pixel_range=remedy), [0, 0.5, 1], atol=0.002)


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("a.gif", "frames"),
        ("a.png", "frames"),
        ("a.webp", "frames"),
        ("a.tif", "pages"),
        ("a.mpo", "images"),
    ],
)
def test_further_frames_are_said_to_be_left_out(tmp_path, name, word):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("black", "white"))
    first.save(tmp_path / name)
    assert not left_out(tmp_path)
    first.save(tmp_path / name, save_all=True, append_images=[second])
    assert word in left_out(tmp_path) and name in left_out(tmp_path) and read(tmp_path).max() < 0.02
    with Image.open(tmp_path / name) as item:
        assert word in left_out([item])


def test_colour_keeps_all_its_bits_and_lost_samples_are_named(tmp_path):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header, row = struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0), b"\0" + b"\x33\x99" * 3
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(row), b"IEND")
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    (tmp_path / "a.ppm").write_bytes(b"P6 1 1 65535\n" + row[1:])
    (tmp_path / "b.ppm").write_bytes(b"P6 1 1 4095\n" + b"\x03\x39" * 3)
    tifffile.imwrite(tmp_path / "a.tif", np.full((1, 1, 3), 0x3399, "u2"), photometric="rgb")
    for path in tmp_path.iterdir():
        expected = 0x339 / 4095 if path.name == "b.ppm" else 0x3399 / 65535
        assert not left_out(path) and np.allclose(read(path), expected, atol=2e-5), path
    bands = np.full((2, 2, 4), 51, "u1")
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="rgb", extrasamples=["unspecified"])
    assert "samples" in left_out(tmp_path / "a.tif") and np.allclose(read(tmp_path / "a.tif"), 0.2)


def test_images_that_pillow_does_not_count_are_said_to_be_left_out(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((2, 5, 5), "u1"), imagej=True, truncate=True)
    (tmp_path / "a.pgm").write_bytes(b"P5 1 1 255\n\x33" * 2)
    assert "pages" in left_out(tmp_path / "a.tif") and "images" in left_out(tmp_path / "a.pgm")
    assert np.allclose(read(tmp_path / "a.pgm"), 0.2)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize("dtype", [">f4", "<f2", ">f8", ">i4", ">i2", "<u2", "u1"])
def test_a_colour_tiff_gives_its_values_in_any_type_and_layout(
    tmp_path, dtype, planes, compression
):
    stored = (COLOUR if planes == "contig" else COLOUR.transpose(2, 0, 1)).astype(dtype)
    how = {"photometric": "rgb", "planarconfig": planes, "compression": compression}
    tifffile.imwrite(tmp_path / "a.tif", stored, **how)
    assert np.allclose(read(tmp_path, pixel_range=(0, 255)), COLOUR.transpose(2, 0, 1) / 255)


@pytest.mark.parametrize("compression", [None, "tiff_lzw", "jpeg"])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK", "YCbCr"])
def test_a_tiff_is_upright_in_every_orientation(tmp_path, mode, compression):
    smooth = Image.fromarray(COLOUR[:3]).resize((32, 24), Image.Resampling.BILINEAR).convert(mode)
    shown = np.atleast_3d(smooth.convert("L" if mode == "L" else "RGB")) / 255
    turned = shown.transpose(1, 0, 2)
    # TIFF 6.0, tag 274, says for each value where the first row and the first column belong.
    upright = [shown, shown[:, ::-1], shown[::-1, ::-1], shown[::-1]]
    upright += [turned, turned[:, ::-1], turned[::-1, ::-1], turned[::-1]]
    for orientation, expected in enumerate(upright, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        smooth.save(tmp_path / "a.tif", exif=exif, compression=compression)
        error = abs(read(tmp_path).transpose(1, 2, 0) - expected).mean()
        assert error < (0.02 if compression == "jpeg" else 0.005), orientation


def test_a_range_that_a_tiff_states_is_used(tmp_path):
    ends = [(340, "i", 1, -100, False), (341, "i", 1, 900, False)]
    tifffile.imwrite(tmp_path / "a.tif", np.int32([[0, 400]]), extratags=ends)
    assert np.allclose(read(tmp_path), [0.1, 0.5])


def test_a_truncated_item_is_named_or_skipped(tmp_path):
    Image.effect_noise((32, 32), 64).save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:300])
    with pytest.raises(alma.AlmaError, match=r"Item 0 .* truncated"):
        read([Image.open(tmp_path / "a.png")])
    items = [Image.open(tmp_path / "a.png"), Image.fromarray(RAMP)]
    assert np.allclose(read(items, skip_unreadable=True), RAMP / 255)


def test_further_arrays_are_said_to_be_left_out(tmp_path):
    images, masks = torch.rand(2, 5, 1, 6, 6)
    np.savez(tmp_path / "a.npz", images=images, masks=masks)
    save_file({"images": images.clone(), "masks": masks.clone()}, tmp_path / "a.safetensors")
    for name, word in (("a.npz", "arrays"), ("a.safetensors", "tensors")):
        assert f"{word} were left out: masks" in left_out(tmp_path / name)
        assert (read(tmp_path / name) == images[0].numpy()).all()
        assert (read(f"{tmp_path / name}:masks") == masks[0].numpy()).all()
    with (tmp_path / "a.npy").open("wb") as file:
        np.save(file, images), np.save(file, masks)
    assert "arrays" in left_out(tmp_path / "a.npy")


def test_the_terminal_says_what_was_left_out(cli, tmp_path):
    (tmp_path / "scans").mkdir(), (tmp_path / "scans" / "clip.mp4").touch()
    page = Image.fromarray(COLOUR)
    page.save(tmp_path / "scans" / "a.tif", save_all=True, append_images=[page])
    (tmp_path / "m.py").write_text("import torch\nmake = lambda: torch.nn.Conv2d(3, 3, 1)")
    given = (f"{tmp_path}/m.py:make", tmp_path / "scans")
    for command in (("audit", "--steps", 2, "--out", tmp_path / "run"), ("conditioning",)):
        code, *said = cli(*command, *given)
        assert code == 0 and "left out: 1 mp4" in "".join(said)
        assert "pages after the first were left out of: a.tif" in "".join(said)


@pytest.mark.parametrize("channels", [0, -1, 2])
def test_channels_that_no_picture_has_name_the_option(cli, photos, tmp_path, channels):
    code, _, said = cli(
        "audit", alma.demo.MODEL, photos, f"--channels={channels}", "--out", tmp_path
    )
    assert code == 2 and "--channels" in said
