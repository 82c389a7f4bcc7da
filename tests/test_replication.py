"""The parts of the replication study that its conclusions rest on."""

import shutil

import numpy as np
import pytest
import torch

from alma import demo
from alma.paper.compare.authors_protocol import Fit
from benchmarks.replication import material, protocol
from benchmarks.replication.cells import FOLDER
from benchmarks.replication.gains import best, with_interval
from benchmarks.replication.mechanism import ill_conditioned


def test_an_interval_over_three_seeds_is_students():
    # With two degrees of freedom, t is 4.303, and the standard error here is 1/√3.
    assert with_interval(np.array([1.0, 2.0, 3.0])) == "+2.0 (−0.5 to +4.5)"


def test_the_best_is_chosen_once_and_not_for_each_seed():
    assert best([np.array([9.0, 0.0]), np.array([5.0, 5.0])]).tolist() == [5, 5]


@pytest.mark.parametrize(("spectrum", "values"), [("gradual", 0.2), ("abrupt", 0.02)])
def test_a_layer_keeps_its_largest_singular_value_and_loses_its_smallest(spectrum, values):
    turn = torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64)).Q
    weight = turn * torch.tensor([4.0, 2.0, 1.0])
    expected = turn * torch.tensor([4.0, values, 0.01])
    torch.testing.assert_close(ill_conditioned(weight, spectrum, 100), expected)


@pytest.mark.slow
def test_a_fit_that_is_killed_ends_where_an_unbroken_one_does(vae, tmp_path, monkeypatch):
    images = demo.crops(8).take(range(8))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(material, "trained", lambda *_: vae)
    monkeypatch.setattr(material, "photographs", lambda *_: images)
    monkeypatch.setattr(protocol, "_BETWEEN_SAVES", 3)
    run, step, taken = (*protocol.LONG_RUN, "alma", 12), Fit.step, []
    unbroken = protocol.fit(*run)
    shutil.rmtree(FOLDER)

    def killed_once(fitting):
        taken.append(fitting.taken)
        if len(taken) == 10:
            raise KeyboardInterrupt
        step(fitting)

    monkeypatch.setattr(protocol, "MARKS", (5, 12))
    monkeypatch.setattr(Fit, "step", killed_once)
    with pytest.raises(KeyboardInterrupt):
        protocol.fit(*run)
    assert protocol.fit(*run) == unbroken
    assert taken == [*range(10), 9, 10, 11]
