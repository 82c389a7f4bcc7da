"""No point of a dense grid passes a bound, on random networks."""

import pytest

from tests.random_networks import check


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 20])
def test_no_point_of_a_grid_passes_a_bound_and_most_bounds_are_tight(first):
    verdicts = [check(seed) for seed in range(first, first + 20)]
    assert verdicts.count("tight") >= 10
