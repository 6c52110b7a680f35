"""What a user can change in the experiments."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from moejax.data.limits import check_limit

RECIPES = ("paper", "replication", "tuned")
#: The settings that accept several values.
SWEEPABLE_SETTINGS = ("sigma", "steps", "penalty", "jitter")


@dataclass(frozen=True)
class Route:
    """How the `replication` recipe reaches the optimum of the paper's loss.

    Attributes:
        pretraining_steps: One expert is trained for this long and then copied. 0 starts from random experts.
        annealing: The stages before the last: a multiple of sigma, and the evaluations at it.
        final_steps: The evaluations at sigma itself.
        gate_output_bias: Whether the gate's last layer has a bias.
        standardizes_range: Whether the gate's frequencies are standardized, and not in kHz.
    """

    pretraining_steps: int = 500
    annealing: tuple[tuple[float, int], ...] = ((2.0, 1000),)
    final_steps: int = 100
    gate_output_bias: bool = False
    standardizes_range: bool = True


@dataclass(frozen=True)
class Config:
    """The settings of `reproduce`. Several values of `sigma`, `steps`, `penalty` or `jitter` are swept in one batch.

    Attributes:
        tables: Any of 2, 3 and 4.
        recipe_names: Any of `"paper"` (the literal reading), `"replication"` and `"tuned"`.
        runs: The runs for each figure; by default the paper's 25, or 20 in table 4.
        seed: Determines the splits and the initializations.
        steps: The maximum number of evaluations in one stage of training. The tuned recipe takes at most 250.
        dtype: Only `float64` can reach the paper's gradient threshold.
        data: A table with the columns speaker, vowel, f1 and f2 in Hz, and optionally category. By default Peterson
            and Barney's.
        sigma: The width in equation 1. This and the next two do not apply to the tuned recipe.
        penalty: Weight decay, which the paper does not use.
        jitter: The noise added to copied experts.
        route: The stages of the replication recipe in tables 2 and 3.
        held_out_route: Those in table 4. It stops earlier, as the paper does there.
    """

    tables: Sequence[int] = (2, 3, 4)
    recipe_names: Sequence[str] = ("tuned", "replication")  # The quicker one first.
    runs: int | None = None
    seed: int = 0
    steps: int | Sequence[int] = 1000
    dtype: Any = np.float32
    data: pd.DataFrame | None = field(default=None, kw_only=True, repr=False)
    sigma: float | Sequence[float] = field(default=0.25, kw_only=True)
    penalty: float | Sequence[float] = field(default=0.0, kw_only=True)
    jitter: float | Sequence[float] = field(default=0.05, kw_only=True)
    route: Route = field(default=Route(), kw_only=True)
    held_out_route: Route = field(default=Route(annealing=((4.0, 600),), final_steps=20), kw_only=True)

    def __post_init__(self) -> None:
        if not set(self.tables) <= {2, 3, 4} or not set(self.recipe_names) <= set(RECIPES):
            raise ValueError(
                f"The tables are 2, 3 and 4, and the recipes {RECIPES}; got {self.tables} and {self.recipe_names}."
            )
        if set(self.tables) == {3} and set(self.recipe_names) <= {"tuned"}:
            raise ValueError(
                "Table 3 needs the replication or paper recipe: the tuned gate assigns no speaker to an expert."
            )
        for name in SWEEPABLE_SETTINGS:
            values = np.atleast_1d(getattr(self, name))
            is_valid = np.isfinite(values) & (values > 0 if name in ("sigma", "steps") else values >= 0)
            if len(values) == 0 or not is_valid.all() or len(set(values)) < len(values):
                raise ValueError(f"{name} must be one or more distinct positive numbers; got {getattr(self, name)}.")
        check_limit("runs", (self.runs or 25) * len(self.get_settings("paper")))

    def get_swept_settings(self) -> list[str]:
        """Return the names of the settings that have several values."""
        return [name for name in SWEEPABLE_SETTINGS if np.size(getattr(self, name)) > 1]

    def get_settings(self, recipe: str) -> pd.DataFrame:
        """Return a row for each combination of the settings that apply to `recipe`."""
        names = ["steps"] if recipe == "tuned" else list(SWEEPABLE_SETTINGS)
        return pd.DataFrame(product(*(np.atleast_1d(getattr(self, name)) for name in names)), columns=names)
