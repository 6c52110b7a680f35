"""`run_grid` against plain loops."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from moejax import run_grid
from moejax.execution.progress import report_progress


def test_rows_equal_a_loop_and_only_structural_axes_are_traced_again():
    traced, fractions = [], []

    def run(scale, size, reduction, key):
        traced.append((size, reduction))
        return {"value": scale * getattr(jnp, reduction)(jax.random.normal(key, (size,)))}

    keys = jax.random.split(jax.random.key(0), 3)
    with report_progress(lambda label, done, total: fractions.append(done / total)):
        table = run_grid(run, scale=[0.5, 2.0], size=[2, 5], reduction=["sum", "max"], key=keys)
    assert sum(isinstance(size, int) for size, _ in traced) == 4 and fractions[-1] == 1
    points = list(product([0.5, 2.0], [2, 5], ["sum", "max"], range(3)))
    pd.testing.assert_frame_equal(table.iloc[:, :4], pd.DataFrame(points, columns=table.columns[:4]))
    np.testing.assert_allclose(table.value, [run(*point[:3], keys[point[3]])["value"] for point in points], 1e-5)


def test_a_mapping_labels_its_values():
    table = run_grid(lambda x: {"total": x.sum()}, x={"short": np.ones(2), "long": np.ones(5)})
    assert table.to_dict("list") == {"x": ["short", "long"], "total": [2, 5]}


def test_many_points_are_evaluated_in_chunks():
    table = run_grid(lambda a, b: {"product": a * b}, a=range(100), b=range(70))
    np.testing.assert_array_equal(table["product"], table.a * table.b)


@pytest.mark.parametrize(
    ("run", "axes", "cause"),
    [
        (lambda a: {"b": jnp.ones(2)}, {"a": [1.0]}, "dict of scalars"),
        (lambda a: {"a": a}, {"a": [1.0]}, "names of axes"),
        (lambda a: {"b": a}, {"a": 3}, "axis 'a'"),
        (lambda a: {"b": a}, {"a": range(10**9)}, "at most 100,000,000"),
    ],
)
def test_invalid_arguments_are_named(run, axes, cause):
    with pytest.raises(ValueError, match=cause):
        run_grid(run, **axes)
