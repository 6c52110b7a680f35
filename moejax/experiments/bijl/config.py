"""What a user can change in the experiments, and the paper's figures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moejax.data.names import describe_unknown_name

EXPERIMENTS = ("1", "2", "3", "4", "held-out")
#: The paper's percentage of frames correct on five classes, by the least number of frames for which a node is updated.
PUBLISHED_ACCURACY = {5.0: 64.8, 10.0: 65.3, 20.0: 65.9, np.inf: 65.1}


@dataclass(frozen=True)
class Config:
    """The settings of `reproduce`.

    Attributes:
        experiments: Any of `"1"`, `"2"`, `"3"`, `"4"` and `"held-out"`.
        dialect: A TIMIT dialect region; by default DR2.
        n_components: The Gaussians for each phone.
        min_frames: The least number of frames for which the paper's rule updates a node. Several values are swept
            in one batch, in experiments 1, 3 and 4.
        swept_min_frames: The values that experiment 2 compares.
        seed: Determines the initializations.
    """

    experiments: Sequence[str] = EXPERIMENTS
    dialect: str | None = None
    n_components: int = 3
    min_frames: float | Sequence[float] = 20.0
    swept_min_frames: Sequence[float] = tuple(PUBLISHED_ACCURACY)
    seed: int = 0

    def __post_init__(self) -> None:
        if unknown := set(map(str, self.experiments)) - set(EXPERIMENTS):
            raise ValueError(describe_unknown_name("experiment", min(unknown), EXPERIMENTS))
