"""Read format 1 as format 2. A folder stays as it is until a run writes to it again.

Format 1 grew by adding entries, so any that `bc4564c` did not write may be absent.
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alma.auditing.store import contents
from alma.auditing.store.upgrade_call import call_of
from alma.data.image.similarity import psnr
from alma.problem.goals.built_in import BUILT_IN
from alma.problem.goals.goal import Goal
from alma.problem.goals.words import GoalWords
from alma.serialising import to_plain
from alma.tensor_files import read_tensors

Json = dict[str, Any]

_ONLY_IN_AUDITS = ("amplification", "input_error", "error_to_original", "clean_error")


def json_file(path: Path, content: Json) -> Json:
    """Return the content of any JSON file of format 1 as format 2 has it."""
    if path.name == contents.SUMMARY_FILE and "origin" in content:
        content = _summary(path.parent, content)
    elif path.name.endswith("-result.json"):
        content = _result(content)
    elif path.name == contents.DEFENCE_FILE and isinstance(content.get("base"), dict):
        # With no fixed draws, a sampling model's outputs hold for one device, and go unchecked.
        base = {"warnings": [], "with_fixed_draws": []} | content["base"]
        content = {"cost": None, "has_weights": False} | content | {"base": base}
    return content | {"format": 2}


def scores(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Fill in the figures that an older batch, or a comparison's cell, lacks.

    A file with no `score` is from when damage was the only goal, so its damage is its score.
    """
    damage = tensors["damage"]
    unknown = dict.fromkeys(_ONLY_IN_AUDITS, torch.full_like(damage, math.nan))
    as_damage = {"score": damage, "clean_score": 0 * damage, "noise_score": tensors["noise_damage"]}
    return unknown | as_damage | tensors


def metadata(stored: dict[str, str]) -> dict[str, str]:
    return {"record": "{}"} | stored


def written_files(folder: Path, run: Json) -> set[str]:
    """Return the files that alma wrote in a folder that has no list of them."""
    names, summary = contents.present(folder, run), folder / contents.SUMMARY_FILE
    if summary.exists() and not (summary.is_file() and b'"origin"' in summary.read_bytes()):
        return names - {contents.SUMMARY_FILE, contents.REPORT_FILE}  # which are someone else's
    return names


def _summary(folder: Path, summary: Json) -> Json:
    summary = summary | {"origin": _origin(summary)}
    if "gains" in summary:
        gains = [g | {k: _cell(g[k]) for k in ("alma", "baseline")} for g in summary["gains"]]
        return summary | {"results": [*map(_cell, summary["results"])], "gains": gains}
    summary["results"] = [*map(_result, summary["results"])]
    if "worst_cases" in summary and not summary.get("worst"):
        summary["worst"] = _worst_cases(folder, summary["clean_psnr"] is not None)
        for number, result in enumerate(summary["results"] if summary["clean_psnr"] else ()):
            result["attacked_psnr"] = _attacked_psnr(folder, number, summary["input_shape"])
    return summary


def _origin(summary: Json) -> Json:
    origin = summary["origin"]
    stored = origin.get("goal", {"name": "damage"})
    goal = to_plain(GoalWords.of(BUILT_IN.get(stored["name"], Goal))) | stored
    first_case = next(iter(summary.get("worst_cases", ())), "]")
    return origin | {
        "goal": goal,
        "call": to_plain(call_of(origin)),
        "losses": [note for note in origin["data_notes"] if "left out" in note],
        "conditional": any("was given its own row of" in guess for guess in origin["guesses"]),
        "from_picture_files": summary["pictures"] and not first_case.endswith("]"),
    }


def _result(result: Json) -> Json:
    ladder = [
        {"score": point["damage"], "noise_score": point["noise_damage"]} | point
        for point in result["ladder"]
    ]
    result = _as_damage(result) | {"ladder": ladder}
    if not (result.get("blame") or result.get("blame_note")):
        result["blame_note"] = "This run is from before alma assigned blame. Run it again."
    return result


def _cell(cell: Json) -> Json:
    return {"std_score": cell["std_damage"], "mean_gain": cell["mean_damage"]} | _as_damage(cell)


def _as_damage(means: Json) -> Json:
    damage = {"mean_score": means["mean_damage"], "mean_noise_score": means["mean_noise_damage"]}
    return damage | means


def _worst_cases(folder: Path, bounded: bool) -> list[Json]:
    examples = read_tensors(folder / contents.EXAMPLES_FILE)
    score = examples.get("score", examples["damage"])
    clean_score = examples.get("clean_score", 0 * score)
    cases = []
    for row, original in enumerate(examples["original"]):
        case = {"score": float(score[row]), "clean_score": float(clean_score[row])}
        for name, side in (("psnr", "attacked"), ("clean_psnr", "original")) if bounded else ():
            case[name] = psnr(float((examples[f"{side}_output"][row] - original).square().mean()))
        cases.append(case)
    return cases


def _attacked_psnr(folder: Path, number: int, shape: list[int]) -> float | None:
    paths = folder.glob(f"perturbations/{number:02}-[0-9]*.safetensors")
    lengths = [read_tensors(path, without=["perturbation"])["error_to_original"] for path in paths]
    if not lengths:
        return None
    return psnr(float(torch.cat(lengths).double().square().mean()) / math.prod(shape))
