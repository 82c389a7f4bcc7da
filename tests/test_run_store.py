"""Run folders: what may be deleted, what may be reused, and those that release 1 wrote."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save

import alma
from alma import demo
from alma.auditing.store.run_store import RunStore
from alma.model.fingerprints import plain_form
from tests import models
from tests.support import ROOT, Wrapped, damage_of, damages_in, summary_of, table_of

pytestmark = pytest.mark.usefixtures("undrawn")

EPS = 8 / 255
RELEASED = ROOT / "tests/samples/released-bc4564c"
INPUTS = (ROOT / "tests/zoo/samples/format-1", RELEASED / "inputs.npy")
COMMANDS = {
    "audit": ("attack", *INPUTS, *["--limit", "4", "--steps", "6", "--batch-size", "2"]),
    "compare": (
        *("compare", *INPUTS, "--limit", 4, "--steps", 4, "--objectives", "output,alma"),
        *("--distances", "l2", "--modes", "per-image", "--no-ablation"),
    ),
    "defend": (
        *("defend", *INPUTS, "--steps", 5, "--effort", "quick"),
        *("--place", "encoder.0", "--max-psnr-drop", 5),
    ),
    "train": (
        "train",
        INPUTS[1],
        *["--family", "vq-vae", "--steps", "6", "--batch-size", "4", "--latent", "4"],
    ),
}
"""What made each release's folders. Their reports and figures were left out, for size."""
MINE = (
    "progress/01-notes.docx",
    "progress/00-result.json.bak",
    "figures/01-draft.pdf",
    "perturbations/00-mine.safetensors",
    "png/00-attacked/000000-inputs copy.png",
    "png/00-original/000000-inputs copy.png",
    "before/notes.txt",
)


def contents(folder, pattern="*"):
    paths = (p for p in folder.rglob(pattern) if p.is_file() and ".alma" not in p.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def stamps(folder):
    kept = (p for p in folder.rglob("*.safetensors") if not p.name.startswith("examples"))
    return {path: path.stat().st_ino for path in kept if "training" not in path.name}


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"format": 1, "mine": true}')


@pytest.mark.slow
@pytest.mark.parametrize("state", ["finished", "killed"])
@pytest.mark.parametrize("kind", COMMANDS)
@pytest.mark.parametrize("release", ["bc4564c", "ac3d6b3"])
def test_a_released_folder_resumes_and_keeps_its_work(cli, tmp_path, release, kind, state):
    released = ROOT / f"tests/samples/released-{release}"
    out = shutil.copytree(released / f"{kind}-{state}", tmp_path / "run")
    before, finished = stamps(out), released / f"{kind}-finished"
    retrains = (kind, state) == ("defend", "killed")
    if retrains:  # a mark, since five steps from the start give much the same filters
        stored = load_file(out / "progress/00-training.safetensors")
        stored["3.weight"] = stored["3.weight"] + 0.1
        (out / "progress/00-training.safetensors").write_bytes(save(stored))
    assert cli(*COMMANDS[kind], "--out", out)[0] == 0
    assert before.items() <= stamps(out).items()
    if kind == "train":
        found, expected = (load_file(f / "model.safetensors") for f in (out, finished))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
        return
    assert cli("report", out)[0] == 0
    if retrains:  # its audits are all new, and so not those of the release's weaker attack
        found, expected = (load_file(f / "filters.safetensors") for f in (out, finished))
        expected["filters.0.first.bias"] = expected["filters.0.first.bias"] + 0.1
        # Three steps were left, at learning rates that add up to 5e-4.
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
        return
    for now, then in zip(*(summary_of(f)["results"] for f in (out, finished)), strict=True):
        if state == "finished":
            assert now["mean_damage"] == pytest.approx(then["mean_damage"], rel=1e-4)
        assert now["mean_damage"] >= 0.9 * then["mean_damage"]  # a later search may find more


@pytest.mark.slow
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("kind", COMMANDS)
def test_overwriting_removes_our_files_and_no_others(cli, tmp_path, kind, listed):
    out = shutil.copytree(RELEASED / f"{kind}-finished", tmp_path / "run")
    if listed:
        assert cli(*COMMANDS[kind], "--out", out)[0] == 0
    plant(out, MINE)
    planted = {name: (out / name).read_bytes() for name in MINE}
    again = ("audit", *INPUTS, "--limit", 2, "--steps", 1)
    again = (*COMMANDS[kind], "--seed", 1) if kind in ("train", "defend") else again
    assert cli(*again, "--out", out, "--overwrite")[0] == 0
    assert cli(*again, "--out", tmp_path / "fresh")[0] == 0
    assert planted.items() <= contents(out).items()
    assert contents(out).keys() - planted.keys() == contents(tmp_path / "fresh").keys()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("audit", "summary.json"),
        ("audit", "run.json"),
        ("audit", "perturbations/00-000000000.safetensors"),
        ("compare", "table.csv"),
        ("defend", "report.html"),
        ("train", "model.safetensors"),
    ],
)
def test_another_tools_file_of_the_same_name_is_refused_and_kept(cli, tmp_path, kind, name):
    plant(tmp_path, [name])
    before = sorted(tmp_path.rglob("*")), contents(tmp_path)
    code, _, errors = cli(*COMMANDS[kind], "--out", tmp_path, "--overwrite")
    assert code == 2 and name in errors
    assert (sorted(tmp_path.rglob("*")), contents(tmp_path)) == before


def test_a_run_never_replaces_its_own_input(cli, tmp_path):
    out = shutil.copytree(RELEASED / "audit-finished", tmp_path / "run")
    before = contents(out)
    code, _, errors = cli("attack", INPUTS[0], out / "png/00-attacked", "--out", out, "--overwrite")
    assert code == 2 and "is an input" in errors and contents(out) == before
    audit = alma.audit(alma.load(INPUTS[0]), out / "png/00-attacked", steps=1)
    with pytest.raises(alma.AlmaError, match="is an input"):
        audit.save(out, overwrite=True)
    assert contents(out) == before


def test_writing_follows_no_link_that_a_folder_came_with(cli, tmp_path):
    out = shutil.copytree(RELEASED / "audit-finished", tmp_path / "run")
    (tmp_path / "thesis").write_text("mine")
    (out / "report.html.alma-partial").symlink_to(tmp_path / "thesis")
    assert cli("report", out)[0] == 0 and (tmp_path / "thesis").read_text() == "mine"


def test_a_list_that_is_a_link_is_not_written_to(vae, images, tmp_path):
    alma.audit(vae, images, steps=1, out=tmp_path / "run")
    (tmp_path / "run/report.html").unlink()
    (tmp_path / "thesis").write_text("mine")
    (listed,) = (tmp_path / "run/.alma").glob("written-*")
    listed.rename(listed.with_name("written-1.jsonl"))
    listed.symlink_to(tmp_path / "thesis")
    with pytest.raises(alma.AlmaError, match="in the way"):
        RunStore(tmp_path / "run").output("another")
    assert (tmp_path / "thesis").read_text() == "mine"


@pytest.mark.parametrize("held", [np.array, set, lambda sizes: {"sizes": sizes}])
def test_a_setting_is_recorded_by_its_values_in_any_container(held):
    assert plain_form(held([1, 2])) == plain_form(held([1, 2])) != plain_form(held([1, 3]))


def test_a_list_cannot_reach_outside_its_folder(vae, images, tmp_path):
    alma.audit(vae, images, steps=1, out=tmp_path / "run")
    plant(tmp_path, ["thesis", "elsewhere/thesis"])
    (tmp_path / "run/link").symlink_to(tmp_path / "elsewhere")
    with next(tmp_path.glob("run/.alma/written-*")).open("a") as file:
        for name in ("../thesis", str(tmp_path / "thesis"), "link/thesis"):
            file.write("\n" + json.dumps(name))
    alma.audit(vae, images, steps=2, out=tmp_path / "run", overwrite=True)
    assert (tmp_path / "thesis").exists() and (tmp_path / "elsewhere/thesis").exists()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["audit", "compare"])
def test_nothing_is_reused_once_the_source_has_changed(cli, photos, tmp_path, command):
    text = "from tests.models import Altered\n\ndef make():\n    return Altered(lambda z: z{})\n"
    options = ("--objectives", "output", "--distances", "l2") if command == "compare" else ()
    arguments = (command, f"{tmp_path}/m.py:make", photos, "--limit", 2, "--steps", 2, *options)
    kept = []
    for change in ("", "  # a comment\n", ".clamp(max=1000)"):  # no stored input reaches the clamp
        (tmp_path / "m.py").write_text(text.format(change))
        assert cli(*arguments, "--out", tmp_path / "run")[0] == 0
        kept.append({path.stat().st_mtime_ns for path in tmp_path.glob("run/p*/*.safetensors")})
    assert kept[0] == kept[1] and not kept[1] & kept[2]


@pytest.mark.slow
@pytest.mark.parametrize("universal", [False, True])
def test_nothing_is_reused_once_attacked_inputs_behave_differently(images, tmp_path, universal):
    def gated(gain):
        def last(x, output):
            known = (x[:, None] == images).flatten(2).all(2).any(1)
            return output * torch.where(known, 1, gain)[:, None, None, None]

        return models.Altered(last=last)

    options = {"steps": 3, "universal": universal}
    old, new = (alma.audit(gated(g), images, out=tmp_path, **options) for g in (1.0, 0.5))
    fresh = alma.audit(gated(0.5), images, **options)
    assert new.results[0].mean_damage == fresh.results[0].mean_damage
    assert new.results[0].mean_damage > 2 * old.results[0].mean_damage


def test_an_outlier_does_not_hide_that_the_other_scores_have_changed(tmp_path):
    model = alma.Autoencoder(Wrapped(torch.nn.Identity(), lambda _, x: x / 2), value_range=None)
    rows = torch.tensor([[1.2, 1.2], [300, 300]])

    def hidden(discount):
        def error(x, y):
            errors = (x - y).square().mean(1)
            return errors.where(errors > 1, discount * errors)

        goal = alma.goals.Hide(0.25, error)
        return alma.audit(model, rows, 0.1, goal=goal, steps=3, out=tmp_path).results[0].succeeded

    assert [hidden(1), hidden(0.75)] == [0, 1]  # the least error is 1.1² / 4, before the discount


def test_a_tolerance_that_no_record_could_hold_is_refused():
    with pytest.raises(alma.AlmaError, match="Give a number, or a tensor"):
        alma.threats.Threat(0.1, tolerance=torch.ones)


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["perturbations/00-000000002*", "png/00-attacked/000003*"])
def test_what_is_missing_is_redone(vae, images, tmp_path, lost):
    options = {"steps": 3, "batch_size": 2, "export_png": True, "out": tmp_path}
    options["objective"] = "output"  # the default attack adds the checks' finds to a kept batch
    alma.audit(vae, images, **options)
    whole, kept = contents(tmp_path), tmp_path / "perturbations/00-000000000.safetensors"
    stamp = kept.stat().st_mtime_ns
    next(tmp_path.glob(lost)).unlink()
    assert alma.audit(vae, images, **options).results[0].images == len(table_of(tmp_path)) == 4
    assert contents(tmp_path).keys() == whole.keys() and kept.stat().st_mtime_ns == stamp
    delta = torch.cat([load_file(p)["perturbation"] for p in sorted(kept.parent.iterdir())])
    torch.testing.assert_close(damages_in(tmp_path), damage_of(vae, images, images + delta))


def test_settings_are_compared_by_what_they_mean(vae, images, tmp_path):
    alma.audit(vae, images, steps=2, out=tmp_path)
    run, before = json.loads((tmp_path / "run.json").read_text()), stamps(tmp_path)
    del run["identity"]["optimizer"]  # as if from before there was such a setting
    (tmp_path / "run.json").write_text(json.dumps(run))
    with pytest.raises(alma.AlmaError, match="another optimizer"):
        alma.audit(vae, images, steps=2, optimizer="adam", out=tmp_path)
    alma.audit(vae, images, "8/255", steps=2, effort="quick", batch_size=1, out=tmp_path)
    assert stamps(tmp_path) == before


class TestAStrangersDefence:
    @pytest.fixture
    def naming(self, tmp_path, monkeypatch):
        """Return a function that makes a defence folder name a source, beside two tell-tales."""
        folder = shutil.copytree(RELEASED / "defend-finished", tmp_path / "gift")
        program = f"import alma\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        program += f"def make():\n    return alma.load({str(INPUTS[0])!r})\n"
        for name in ("gift/inside.py", "gift/__init__.py", "outside.py"):
            (tmp_path / name).write_text(program)
        (tmp_path / "link.py").symlink_to(folder / "inside.py")
        monkeypatch.chdir(tmp_path)

        def name(source, folder=folder, **more):
            description = json.loads((folder / "defence.json").read_text())
            description["base"]["source"] = {"source": source, **more}
            (folder / "defence.json").write_text(json.dumps(description))
            return folder

        return name

    @pytest.mark.parametrize(
        "place", ["gift/inside.py", "gift/before/../inside.py", "link.py", "gift.inside", "gift"]
    )
    def test_never_has_a_file_inside_it_run(self, naming, tmp_path, place):
        with pytest.raises(alma.AlmaError, match=r"inside the defence.*--base"):
            alma.load(naming(f"{place}:make"), run_code=True)
        assert not (tmp_path / "ran").exists()
        alma.load("gift", base=INPUTS[0])

    def test_cannot_get_round_that_through_another_defence(self, naming, tmp_path):
        naming("gift/inside.py:make", shutil.copytree("gift", tmp_path / "second"))
        with pytest.raises(alma.AlmaError, match="inside the defence"):
            alma.load(naming("second"), run_code=True)
        assert not (tmp_path / "ran").exists()

    @pytest.mark.slow
    def test_is_not_replaced_by_a_defence_that_is_built_on_it(self, naming, cli):
        naming(str(INPUTS[0]))
        few = INPUTS[1], "--steps", "1", "--effort", "quick"
        assert cli("defend", "gift", *few, "--out", "second")[0] == 0
        code, _, errors = cli("defend", "second", *few, "--out", "gift", "--overwrite")
        assert code == 2 and "is an input" in errors

    def test_has_any_other_file_named_or_forbidden(self, naming, tmp_path, cli, capsys):
        folder = naming(f"{tmp_path}/outside.py:make", run_code=True)
        for flags in ((), ("--no-run-code",)):
            code, _, errors = cli("conditioning", folder, INPUTS[1], *flags)
            assert code == 2 and "outside.py" in errors and not (tmp_path / "ran").exists()
        alma.load(naming(f"{tmp_path}/outside.py:make"), run_code=True)
        assert "outside.py" in capsys.readouterr().err and (tmp_path / "ran").exists()


def test_a_saved_copy_has_only_the_runs_own_files(images, tmp_path):
    audit = alma.audit(alma.load(demo.MODEL), images, EPS, steps=1, out=tmp_path / "run")
    own = contents(tmp_path / "run")
    plant(tmp_path / "run", MINE)
    audit.save(tmp_path / "copy")
    assert contents(tmp_path / "copy") == own
