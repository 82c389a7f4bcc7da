"""Comparisons, and the authors' protocol."""

import pytest
import torch
from safetensors.torch import load_file

import alma
from alma import demo
from alma.auditing.intervals import paired_ratio
from alma.paper.compare.authors_protocol import perturbed
from tests.support import summary_of, table_of


def test_the_interval_of_a_ratio_matches_the_delta_method():
    bottom = 5 + torch.randn(400)
    top = 1.2 * bottom + 0.5 * torch.randn(400)
    ratio = paired_ratio(top, bottom)
    half = 1.96 * (top - ratio.value * bottom).std() / (400**0.5 * bottom.mean())
    assert ratio.value == pytest.approx((top.mean() / bottom.mean()).item())
    assert (ratio.high - ratio.low) / 2 == pytest.approx(half.item(), rel=0.1)


def test_the_papers_protocol_rescales_and_normalises_over_the_batch():
    images, delta = torch.tensor([[0.0, 0.5], [0.5, 1.0]]), torch.tensor([[-4.0, 2.0]])
    moved = torch.tensor([[-0.1, 0.55], [0.4, 1.05]])
    torch.testing.assert_close(perturbed(images, delta, 0.1, together=True), (moved + 0.1) / 1.15)


@pytest.mark.slow
def test_each_cell_is_the_attack_it_names_and_finished_cells_are_kept(cli, photos, vae, tmp_path):
    options = ("--limit", 4, "--steps", 4, "--eps", "0.02,0.04", "--distances", "l2,cosine")
    command = ("compare", demo.MODEL, photos, *options, "--out", tmp_path)
    assert cli(*command)[0] == 0
    table, summary = table_of(tmp_path, "table.csv"), summary_of(tmp_path)
    assert len(table) == 2 * 2 * (4 * 2 + 1 + 2)
    images = alma.attack(vae, photos, 0).adversarial[:4]
    for gain in summary["gains"]:
        found = []
        for cell in (gain["alma"], gain["baseline"]):
            method = {name: cell[name] for name in ("eps", "objective", "distance")}
            result = alma.attack(
                vae, images, steps=4, universal=cell["mode"] == "universal", **method
            )
            found.append(result.mean_damage)
        assert gain["ratio"]["value"] == pytest.approx(found[0] / found[1], rel=1e-4)
    assert {row["weighting"] for row in table} == {"kappa", "uniform", "random"}
    assert len(list(tmp_path.glob("figures/*.pdf"))) == 7

    lost, *kept = sorted(tmp_path.glob("progress/*"))
    stamps = [path.stat().st_mtime_ns for path in kept]
    lost.unlink()
    assert cli(*command)[0] == 0 and stamps == [path.stat().st_mtime_ns for path in kept]
    assert summary_of(tmp_path)["results"][0]["mean_damage"] == summary["results"][0]["mean_damage"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["universal", "per-image"])
def test_the_papers_damage_is_the_error_against_the_attacked_input(
    cli, photos, vae, tmp_path, mode
):
    options = (
        "--protocol",
        "paper",
        "--objectives",
        "lma",
        "--distances",
        "cosine",
        "--modes",
        mode,
    )
    assert (
        cli(
            "compare", demo.MODEL, photos, *options, "--limit", 4, "--steps", 40, "--out", tmp_path
        )[0]
        == 0
    )
    cell = load_file(tmp_path / summary_of(tmp_path)["results"][0]["file"])
    expected = (cell["attacked"] - vae(cell["attacked"])).flatten(1).norm(dim=1)
    torch.testing.assert_close(cell["damage"][:3], expected)
    assert "paper’s protocol" in (tmp_path / "report.html").read_text()
