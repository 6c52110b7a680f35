"""Training and evaluating the runs of one cell, as one batch."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from moejax.core.batch import Batch
from moejax.core.solver import Solution
from moejax.core.tree import PyTree, tree_take
from moejax.execution.mapping import map_runs
from moejax.experiments.nowlan import recipes
from moejax.experiments.nowlan.config import Config
from moejax.experiments.nowlan.data import VowelData, build_inputs
from moejax.experiments.nowlan.recipes import Cell
from moejax.moe.growth import MIN_EXPERT_USAGE
from moejax.moe.model import MixtureOfExperts
from moejax.training.moe_stages import train_in_stages

#: In the replication recipe, a new speaker gets the expert that this many most similar training speakers favor.
#: It is the best value on Hillenbrand's vowels.
N_SIMILAR_SPEAKERS = 5


class Simulation(NamedTuple):
    """The runs of one cell. Every array has a leading run axis.

    Attributes:
        model: The architecture.
        solutions: The fits.
        inputs: Every token's inputs.
        is_training: Which tokens were trained on.
        is_test: Which tokens are scored as held out.
        predictions: Each token's predicted class.
        gate: The mixing proportions `(n_runs, n_tokens, n_experts)` of the paper's mixtures; otherwise `None`.
    """

    model: Any
    solutions: Solution
    inputs: Batch
    is_training: np.ndarray
    is_test: np.ndarray
    predictions: np.ndarray
    gate: Any


def _predict_labels(model: Any, params: PyTree, inputs: Batch) -> Array:
    return model.predict(params, inputs).argmax(1)


def _apply_gate(model: MixtureOfExperts, params: PyTree, inputs: Batch) -> Array:
    return model.apply_gate(params, inputs.gate_x)


def _apply_experts(
    model: MixtureOfExperts, enrollment_labels: Array, params: PyTree, inputs: Batch
) -> tuple[Array, Array]:
    """Return each expert's class for each token, and its log density of `enrollment_labels`."""
    block = inputs._replace(y=enrollment_labels[:, None])
    return jnp.argmax(model.apply_experts(params, inputs.x), 2), model.compute_log_densities(params, block).T


def _score_experts_by_likelihood(data: VowelData, log_densities: np.ndarray, usage: np.ndarray) -> np.ndarray:
    """Return each active expert's log-likelihood of each speaker's enrollment tokens."""
    enrollment = data.get_indicators("speaker") * data.table.is_enrollment.to_numpy()[:, None]
    return np.where(usage[:, None] >= MIN_EXPERT_USAGE, enrollment.T @ log_densities, -np.inf)


def _score_experts_by_similarity(
    data: VowelData, gate: np.ndarray, is_training: np.ndarray, n_similar: int
) -> np.ndarray:
    """Return the total gate of the training speakers whose enrollment tokens are nearest to each speaker's."""
    formants, first_tokens = data.enrollment_formants, np.unique(data.get_codes("speaker"), return_index=True)[1]
    squares = (formants[:, None] - formants[None]) ** 2
    distances = np.nansum(squares, 2) / np.maximum(np.isfinite(squares).sum(2), 1) + 1e9 * np.isnan(squares).all(2)
    distances = np.where(is_training[:, None, first_tokens], distances, np.inf)
    is_similar = (distances.argsort(2).argsort(2) < n_similar) & np.isfinite(distances)
    return is_similar @ gate[:, first_tokens]


def predict_new_speakers(
    data: VowelData, cell: Cell, simulation: Simulation, dtype: Any, n_similar: int = N_SIMILAR_SPEAKERS
) -> np.ndarray:
    """Classify each token with the one expert that is selected from its speaker's enrollment tokens."""
    enrollment_labels = np.where(data.table.is_enrollment, data.get_codes("vowel"), 0)
    shared, batched = (simulation.model, enrollment_labels), (simulation.solutions.params, simulation.inputs)
    expert_labels, log_densities = map_runs(_apply_experts, shared, batched, dtype)
    if cell.recipe == "paper":
        usage = np.einsum(
            "rn,rne->re", simulation.is_training / simulation.is_training.sum(1, keepdims=True), simulation.gate
        )
        scores = _score_experts_by_likelihood(data, log_densities, usage)
    else:
        scores = _score_experts_by_similarity(data, simulation.gate, simulation.is_training, n_similar)
    return np.take_along_axis(expert_labels, scores.argmax(2)[:, data.get_codes("speaker"), None], 2)[..., 0]


def simulate(
    data: VowelData,
    cell: Cell,
    runs: pd.DataFrame,
    config: Config,
    tuned_settings: tuple | None = None,
    compile_only: bool = False,
) -> Simulation:
    """Train each of `runs`, which has a `seed` and the settings, and classify every token without its label.

    `tuned_settings` replaces those of the tuned recipe. With `compile_only`, every stage stops after one step.
    """
    seeds, n_tokens, is_enrollment = runs.seed.to_numpy(np.uint32), len(data.table), data.table.is_enrollment.to_numpy()
    # Every system and recipe gets the same splits.
    is_held_out = np.array(
        [data.draw_test_tokens(cell.is_new_speaker_test, seed) for seed in seeds]
        if cell.table == 4
        else np.zeros((len(seeds), n_tokens), bool)
    )
    splits, split_index = np.unique(is_held_out, axis=0, return_inverse=True)
    route = config.held_out_route if cell.table == 4 else config.route
    standardizes_range = (cell.recipe, cell.system) == ("replication", "mixture") and route.standardizes_range
    inputs = build_inputs(
        data,
        cell.gate_inputs,
        cell.system,
        ~splits,
        in_logs=cell.recipe == "tuned",
        standardizes_range=standardizes_range,
    )
    # A token that the gate is shown would be its own answer, so it is not trained on.
    is_training = ~splits & ~is_enrollment if cell.gate_inputs == "enrollment" else ~splits
    datasets = [
        tree_take(tree_take(inputs, split)._replace(y=data.get_codes("vowel")), mask)
        for split, mask in enumerate(is_training)
    ]

    if cell.recipe == "tuned":
        stages = [recipes.build_tuned_stage(cell, len(data.get_labels("vowel")), runs.steps.to_numpy(), tuned_settings)]
    else:
        stages = recipes.build_stages(cell, data, runs, route, is_training.sum(1)[split_index])
    if compile_only:
        # A lower step limit would change the plan, and so the program.
        stages = [stage._replace(solver=replace(stage.solver, tol=np.inf)) for stage in stages]
    label = f"table {cell.table}, {cell.inputs}, {cell.recipe} {cell.system}"
    solutions = train_in_stages(stages, datasets, split_index, seeds, config.dtype, label=label)

    model, inputs = stages[-1].solver.model, tree_take(inputs, split_index)
    has_gate = cell.recipe != "tuned" and cell.system == "mixture"
    # Predictions do not depend on sigma, which has one value for each run.
    model = model if cell.recipe == "tuned" else replace(model, family=type(model.family)())
    predictions = map_runs(_predict_labels, (model,), (solutions.params, inputs), config.dtype)
    gate = map_runs(_apply_gate, (model,), (solutions.params, inputs), config.dtype) if has_gate else None
    is_test = is_held_out & ~is_enrollment if cell.is_new_speaker_test else is_held_out
    simulation = Simulation(model, solutions, inputs, is_training[split_index], is_test, predictions, gate)
    if cell.is_new_speaker_test and has_gate:
        selected = predict_new_speakers(data, cell, simulation, config.dtype)
        return simulation._replace(predictions=np.where(is_held_out, selected, predictions))
    return simulation
