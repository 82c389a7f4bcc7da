"""Comparisons, and the authors' protocol."""

import pytest
import torch
from safetensors.torch import load_file

import alma
from alma import demo
from alma.api.jobs import job_for
from alma.auditing.intervals import paired_ratio
from alma.paper.compare.authors_protocol import Fit, perturbed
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


class Shrinking(torch.nn.Module):
    """Keeps the first of two halves, and turns the second grey."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = torch.nn.Identity(), torch.nn.Identity()

    def forward(self, images):
        kept = torch.arange(images.shape[-1]) < images.shape[-1] // 2
        return self.decoder(self.encoder(torch.where(kept, images, 0.5)))


@pytest.mark.parametrize("against_input", [False, True])
def test_the_authors_output_attack_moves_what_is_lost_and_eq_2_what_is_kept(against_input):
    images = torch.full((2, 1, 8, 8), 0.5)
    images[..., 0, :2] = torch.tensor([0.0, 1.0])  # so that min–max normalising changes little
    job = job_for(Shrinking(), images, 0.02, {"objective": "output", "universal": True})
    with job.traced() as tracer:
        fit = Fit(job.attack(tracer), [[0]], against_input)
        start = fit.delta.detach().clone()
        for _ in range(20):
            fit.step()
    # Adam moves an entry with a steady gradient by its rate in each step.
    kept, lost = (half.abs().median().item() for half in (fit.delta - start).chunk(2, -1))
    assert [kept, lost] == pytest.approx([0, 20e-4] if against_input else [20e-4, 0], abs=2e-4)


@pytest.mark.slow
def test_the_papers_protocol_shows_the_authors_attack_beside_eq_2_and_signs(cli, photos, tmp_path):
    options = ("--protocol", "paper", "--distances", "l2", "--limit", 4, "--steps", 20)
    code, printed, *_ = cli("compare", demo.MODEL, photos, *options, "--out", tmp_path)
    summary, page = summary_of(tmp_path), (tmp_path / "report.html").read_text()
    assert code == 0
    for label in ("authors-output (l2)", " output (l2)", "random signs"):
        assert label in printed and f"<td>{label.strip()}</td>" in page
    cells = summary["results"]
    # Earlier releases stored the others under these numbers.
    assert [cell["objective"] for cell in cells[12:]] == ["authors-output"] * 2
    assert len(summary["gains"]) == len(summary["gains_as_published"]) == 2
    for best, published in zip(summary["gains"], summary["gains_as_published"], strict=True):
        damage = {
            cell["objective"]: cell["mean_damage"]
            for cell in cells
            if (cell["mode"], cell["weighting"]) == (best["alma"]["mode"], "kappa")
        }
        theirs = max(damage["latent"], damage["authors-output"])
        assert damage["authors-output"] != damage["output"]
        assert published["ratio"]["value"] == pytest.approx(damage["alma"] / theirs)
        assert best["ratio"]["value"] == pytest.approx(
            damage["alma"] / max(theirs, damage["output"])
        )
