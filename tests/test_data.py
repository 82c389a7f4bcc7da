"""Files and arrays as people really save them."""

import gzip
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import alma
from alma.data import DataOptions, open_samples
from alma.problem.threats.eps import parse_budgets
from tests.support import notes_of, save_pictures


def read(source, **options):
    samples = open_samples(source, DataOptions(**options))
    return samples.take(range(len(samples)))


@pytest.fixture
def levels():
    return np.random.default_rng(0).integers(0, 256, (5, 8, 6, 3), dtype=np.uint8)


@pytest.fixture
def expected(levels):
    return torch.from_numpy(levels).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize(("name", "order"), [("a.png", "<"), ("a.tif", "<"), ("a.tiff", ">")])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, name, order):
    values = [[0, 255], [1000, 30000]]
    Image.fromarray(np.array(values, dtype=order + "u2")).save(tmp_path / name)
    assert torch.equal(read(tmp_path)[0, 0], torch.tensor(values) / 65535)


def test_exif_orientation_is_applied(tmp_path):
    stored = np.zeros((8, 16), dtype=np.uint8)
    stored[:, :8] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # the stored left is the top
    Image.fromarray(stored).save(tmp_path / "a.jpg", exif=exif)
    (upright,) = read(tmp_path / "a.jpg")[0]
    assert upright.shape == (16, 8) and upright[:8].min() > 0.95 and upright[8:].max() < 0.05


def test_every_form_does_the_damage_of_its_clean_png(tmp_path, vae, images):
    colour = Image.fromarray((images[0] * 255).round().byte().permute(1, 2, 0).numpy())
    grey, palette = colour.convert("L"), colour.quantize(64)
    exif = Image.Exif()
    exif[0x0112] = 6
    lossy = {"quality": 98, "subsampling": 0}
    forms = {
        "A.JPG": (colour, colour, lossy),
        "b.webp": (colour, colour, {"lossless": True}),
        "c grey.png": (grey, grey, {}),
        "d/palette.gif": (palette, palette, {}),
        "d/rgba.png": (colour.convert("RGBA"), colour, {}),
        "e.jpeg": (colour.convert("CMYK"), colour, lossy),
        "f.tif": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), grey, {}),
        "g.jpg": (colour.rotate(90), colour, lossy | {"exif": exif}),
        "h.bmp": (colour.resize((80, 64)), colour.resize((80, 64)), {}),
        "été.png": (colour, colour, {}),
    }
    messy, clean = tmp_path / "messy", tmp_path / "clean"
    (messy / "d").mkdir(parents=True), clean.mkdir()
    for number, (name, (saved, meant, options)) in enumerate(forms.items()):
        saved.save(messy / name, **options)
        meant.convert("RGB").save(clean / f"{number}.png")
    for litter in (".DS_Store", "._a.jpg", "notes.txt"):
        (messy / litter).write_bytes(b"\0\5\26\7")
    samples = open_samples(messy, DataOptions(size=(32, 32)))
    assert [samples.name(i) for i in range(len(samples))] == list(forms)
    # The default attack would pass what it learns on the lossy pictures to the others.
    alone = {"effort": "quick", "objective": "output"}
    found, wanted = (alma.attack(vae, folder, 8 / 255, **alone).damage for folder in (messy, clean))
    for name, ratio in zip(forms, (found / wanted).tolist(), strict=True):
        assert ratio == pytest.approx(1, abs=0.05 if ".jp" in name.lower() else 1e-5), name


def test_a_truncated_picture_is_named(tmp_path, images):
    save_pictures(images, tmp_path)
    (tmp_path / "002.png").write_bytes((tmp_path / "002.png").read_bytes()[:400])
    with pytest.raises(alma.AlmaError, match=r"002\.png is truncated.*--skip-unreadable"):
        read(tmp_path)
    samples = open_samples(tmp_path, DataOptions(skip_unreadable=True))
    assert len(samples) == 3 and "002.png" in notes_of(samples)[0]


def test_mixed_sizes_need_a_size_and_are_cropped_at_the_centre(tmp_path):
    wide = torch.zeros(1, 1, 8, 24)
    wide[..., 8:16] = 1
    save_pictures(wide, tmp_path, ["wide.png"]), save_pictures(torch.ones(1, 1, 4, 4), tmp_path)
    with pytest.raises(alma.AlmaError, match="--size"):
        read(tmp_path)
    assert torch.equal(read(tmp_path, size=(4, 4)), torch.ones(2, 1, 4, 4))


@pytest.mark.parametrize(
    "stored",
    [
        lambda a: a,
        lambda a: a.transpose(0, 3, 1, 2),
        lambda a: np.asfortranarray(a / 255),
        lambda a: (a.transpose(0, 3, 1, 2) / 255).astype(">f4"),
        lambda a: a.astype(np.uint16) * 257,
    ],
)
def test_arrays_read_alike_in_any_layout_and_type(tmp_path, levels, expected, stored):
    np.save(tmp_path / "a.npy", stored(levels))
    np.savez_compressed(tmp_path / "a.npz", images=stored(levels), labels=np.arange(5))
    for source in (
        stored(levels),
        tmp_path / "a.npy",
        tmp_path / "a.npz",
        f"{tmp_path}/a.npz:images",
    ):
        torch.testing.assert_close(read(source).float(), expected)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_files_plain_or_gzipped(tmp_path, levels, expected, pack):
    content = struct.pack(">4I", 0x803, 5, 8, 6) + levels[..., 0].tobytes()
    path = tmp_path / ("images-idx3-ubyte" + ("" if pack is bytes else ".gz"))
    path.write_bytes(pack(content))
    assert torch.equal(read(path), expected[:, :1])
    path.write_bytes(pack(content)[:-30])
    with pytest.raises(alma.AlmaError, match="truncated"):
        read(path)


@pytest.mark.parametrize("shape", [(5, 3, 8, 3), (8, 8, 3), (3, 8, 8)])
def test_an_ambiguous_layout_names_the_flag(shape):
    with pytest.raises(alma.AlmaError, match="--layout"):
        read(np.zeros(shape))


def test_a_stated_layout_settles_it(levels, expected):
    assert torch.equal(read(levels[0], layout="hwc"), expected[:1])
    assert torch.equal(read(levels[:, :3], layout="nhwc"), expected[:, :, :3])


def test_datasets_and_loaders_of_tensors_tuples_and_dicts(levels, expected):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(expected)

    pairs = TensorDataset(expected, torch.arange(5))
    dicts = [{"label": torch.tensor(1), "image": image, "path": "a"} for image in expected]
    pictures = [(Image.fromarray(array), 0) for array in levels]
    for dataset in (pairs, dicts, Stream(), list(expected)):
        for source in (
            dataset,
            DataLoader(dataset, batch_size=2),
            DataLoader(dataset, batch_size=None),
        ):
            assert torch.equal(read(source), expected)
    assert torch.equal(read(pictures), expected)
    state = torch.get_rng_state()
    assert torch.equal(*(read(DataLoader(pairs, 2, shuffle=True)) for _ in range(2)))
    assert torch.equal(state, torch.get_rng_state())


def test_raw_rows_are_left_as_they_are():
    rows = np.array([[-3, 700], [2, 9]], dtype=np.int64)
    assert read(rows, bounded=False).tolist() == [[-3, 700], [2, 9]]
    with pytest.raises(alma.AlmaError, match="Input 1 holds NaN"):
        read(np.array([[0, 1], [np.nan, 1]]), bounded=False)


def test_pickled_arrays_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[{}]], dtype=object))
    with pytest.raises(alma.AlmaError, match="pickled"):
        read(tmp_path / "a.npy")


def test_input_past_a_limit_is_refused_from_its_header(tmp_path):
    (tmp_path / "huge.gz").write_bytes(
        gzip.compress(struct.pack(">4I", 0x803, 10**6, 10**4, 10**4))
    )
    (tmp_path / "huge.pgm").write_bytes(b"P5 20000 20000 255\n")
    for attempt in (
        lambda: read(tmp_path / "huge.gz"),
        lambda: read(tmp_path / "huge.pgm"),
        lambda: read(np.broadcast_to(np.float32(0), (2, 3, 9000, 9000))),
        lambda: read(tmp_path, size=(10**5, 10**5)),
        lambda: parse_budgets(np.linspace(0, 1, 65)),
    ):
        with pytest.raises(alma.AlmaError, match="limit"):
            attempt()


@given(
    st.lists(st.integers(0, 255), min_size=1, max_size=9, unique=True),
    st.sampled_from([",", " ", ", "]),
)
def test_budgets_read_alike_as_fractions_decimals_and_lists(counts, separator):
    values = tuple(count / 255 for count in counts)
    assert parse_budgets(separator.join(f"{count}/255" for count in counts)) == values
    assert parse_budgets(separator.join(map(str, values))) == parse_budgets(values) == values


def test_a_decimal_comma_is_not_read_as_two_budgets():
    with pytest.raises(alma.AlmaError, match="with a point"):
        parse_budgets("0,03")
