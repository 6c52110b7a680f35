"""The architecture and the stages of training for each cell of the tables, under each recipe."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from moejax import moe, optimize
from moejax.experiments.nowlan import published
from moejax.experiments.nowlan.config import Route
from moejax.experiments.nowlan.data import VowelData
from moejax.moe.blended import BlendedExperts
from moejax.moe.growth import resize_model
from moejax.training.moe_stages import Stage

#: The winners of benchmarks/tune_nowlan.py, on Hillenbrand's vowels. For a mixture: modes, Student's degrees of
#: freedom and penalty. For a network: hidden units, activation and penalty. A speaker's identity cannot be held out,
#: so it takes the settings of the category.
TUNED_SETTINGS: dict[str, dict[str, tuple]] = {
    "mixture": {
        "formants": (3, 8.0, 300.0),
        "speaker": (1, 8.0, 300.0),
        "category": (1, 8.0, 300.0),
        "category+range": (1, 30.0, 1000.0),
        "range": (1, 30.0, 2000.0),
        "enrollment": (3, 8.0, 5000.0),
    },
    "network": {
        "formants": (48, "relu", 0.2),
        "speaker": (16, "relu", 4.0),
        "category": (16, "relu", 4.0),
        "category+range": (48, "relu", 4.0),
        "range": (16, "tanh", 4.0),
        "enrollment": (48, "tanh", 4.0),
    },
}
TUNED_MAX_STEPS = 250


@dataclass(frozen=True)
class Cell:
    """One figure of one table."""

    table: int
    inputs: str
    system: str
    recipe: str

    @property
    def is_new_speaker_test(self) -> bool:
        return self.table == 4 and self.inputs == "speaker"

    @property
    def gate_inputs(self) -> str:
        """What the gate sees. The tuned recipe shows it a new speaker's three labelled tokens."""
        return "enrollment" if self.is_new_speaker_test and self.recipe == "tuned" else self.inputs


def build_paper_model(inputs: str, system: str, n_classes: int) -> moe.MixtureOfExperts:
    """Return table 1's architecture, with sigmoid units and weights that start within 0.5 of zero."""
    n_experts, expert_size, gate_size, network_size = published.ARCHITECTURES[inputs]
    if system == "network":
        n_experts, expert_size = 1, network_size
    expert = moe.MLP(n_classes, (expert_size,), "sigmoid", init_range=0.5)
    gate = moe.MLP(n_experts, (gate_size,) if gate_size else (), "sigmoid", init_range=0.5, zero_output=True)
    return moe.MixtureOfExperts(n_experts, expert, gate, moe.SquaredError())


def build_tuned_stage(cell: Cell, n_classes: int, steps: Any, settings: tuple | None = None) -> Stage:
    """Return blended Gaussian experts, or a softmax network, under L-BFGS with weight decay."""
    size, variant, penalty = settings or TUNED_SETTINGS[cell.system][cell.gate_inputs]
    model: Any = (
        BlendedExperts(8, n_classes, size, degrees_of_freedom=variant)
        if cell.system == "mixture"
        else moe.MixtureOfExperts(1, moe.MLP(n_classes, (size,), variant))
    )
    return Stage(optimize.LBFGS(model, penalty=penalty, max_steps=np.minimum(steps, TUNED_MAX_STEPS)))


def build_stages(cell: Cell, data: VowelData, runs: pd.DataFrame, route: Route, n_training: np.ndarray) -> list[Stage]:
    """Return the stages of the paper's or the replication recipe. `runs` has each run's settings."""
    model = build_paper_model(cell.inputs, cell.system, len(data.get_labels("vowel")))
    # The paper's thresholds apply to the gradient of the total error, and solvers use the mean.
    tol = (1e-4 if cell.table == 4 else 1e-8) / n_training
    schedule, pretraining_steps = [(1.0, np.inf)], 0
    if cell.recipe == "replication" and cell.system == "mixture":
        model = replace(model, gate=replace(model.gate, output_bias=route.gate_output_bias))
        schedule, pretraining_steps = [*route.annealing, (1.0, route.final_steps)], route.pretraining_steps

    def build_stage(n_experts: int, sigma_factor: float, steps: float, n_gate_features: int | None = None) -> Stage:
        stage_model = replace(
            resize_model(model, n_experts), family=moe.SquaredError(sigma_factor * runs.sigma.to_numpy())
        )
        max_steps = np.minimum(runs.steps.to_numpy(), steps)
        solver = optimize.ConjugateGradient(stage_model, penalty=runs.penalty.to_numpy(), tol=tol, max_steps=max_steps)
        return Stage(solver, n_gate_features, runs.jitter.to_numpy())

    stages = [build_stage(1, 1.0, pretraining_steps, 0)] if pretraining_steps else []
    if cell.system == "mixture" and cell.inputs == "category+range":
        # The paper's hierarchy: one expert for each category, behind a gate that sees only the category.
        n_categories = len(data.get_labels("category"))
        stages.append(build_stage(min(n_categories, model.n_experts - 1), *schedule[0], n_categories))
    return stages + [build_stage(model.n_experts, *step) for step in schedule]
