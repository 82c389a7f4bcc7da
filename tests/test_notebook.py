"""Results in a notebook."""

import nbformat
import pytest
from nbclient import NotebookClient

import alma
from alma import demo
from tests.support import ROOT


@pytest.mark.slow
def test_the_example_runs_and_shows_its_audits(tmp_path):
    notebook = nbformat.read(ROOT / "examples/first_audit.ipynb", 4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("steps=200", "steps=12").replace("steps=300", "steps=3")
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.data for output in outputs if output.output_type == "execute_result"]
    assert len(shown) == 4 and all(len(each["text/plain"]) < 300 for each in shown)
    assert not any("Warning" in output.get("text", "") for output in notebook.cells[1].outputs)
    assert "&amp;" not in shown[0]["text/html"].partition("</style>")[0]
    for audit in (shown[0], shown[3]):
        assert "A change of 8/255 takes the output" in audit["text/html"]
        assert audit["text/html"].count("<img") == 6 and "0.0313" not in audit["text/html"]


@pytest.mark.slow
def test_each_result_is_short_and_says_eps_in_grey_levels(vae, images):
    audit = alma.audit(vae, images[:2], [2 / 255, 8 / 255], steps=2)
    goal = alma.goals.Hide(0.5)
    results = (
        *(audit, audit.summary, audit.results[0], audit.summary.conditioning),
        alma.attack(vae, images, steps=2),
        alma.prove(demo.detector().eval(), demo.READINGS, 0.01, columns=demo.COLUMNS, goal=goal),
    )
    assert all(len(repr(result)) < 250 for result in results)
    assert "eps=[2/255, 8/255]" in audit.summary.origin.command
