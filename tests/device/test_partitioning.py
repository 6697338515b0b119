import numpy as np
import pytest

from dermedge.learning.partitioning import partition, silhouette


@pytest.mark.parametrize("sizes", [(20, 20), (30, 8, 12), (10,) * 7])
def test_groups_that_lie_apart_are_found_and_counted(sizes):
    rng, truth = np.random.default_rng(0), np.repeat(range(len(sizes)), sizes)
    rows = (rng.normal(size=(len(sizes), 300))[truth] + rng.normal(size=(len(truth), 300))).astype(np.float32)
    groups = partition(rows, 4)
    assert np.array_equal(groups[:, None] == groups, truth[:, None] == truth)


def test_copies_of_few_rows_are_one_group():
    assert not partition(np.tile(np.eye(7), (5, 1)), 4).any()


def test_silhouette_of_points_on_a_line():
    line = np.array([0.0, 1, 4, 6, 20])
    expected = ((5 - 1) / 5 + (4 - 1) / 4 + (3.5 - 2) / 3.5 + (5.5 - 2) / 5.5 + 0) / 5
    assert silhouette(abs(line[:, None] - line), np.array([0, 0, 3, 3, 1])) == pytest.approx(expected)
