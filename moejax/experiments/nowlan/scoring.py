"""A row of results for each run of a simulation."""

from typing import Any

import numpy as np
import pandas as pd

from moejax.core.solver import Status
from moejax.core.tree import count_parameters, tree_take
from moejax.experiments.nowlan.data import VowelData
from moejax.experiments.nowlan.recipes import Cell
from moejax.experiments.nowlan.simulation import Simulation
from moejax.moe.growth import MIN_EXPERT_USAGE


def _join_rows(values: np.ndarray) -> list[str]:
    return [" ".join(map(str, row)) for row in values]


def _find_majority_experts(data: VowelData, column: str, winners: np.ndarray) -> np.ndarray:
    """Return the expert that wins most tokens of each vowel or speaker. `winners` is one-hot over the experts."""
    return (data.get_indicators(column).T @ winners).argmax(2)


def compute_purity(speaker_experts: np.ndarray, speaker_categories: np.ndarray) -> np.ndarray:
    """Return, for each run, the percentage of speakers who are in the majority category of their expert."""
    experts, categories = (
        np.eye(speaker_experts.max() + 1)[speaker_experts],
        np.eye(speaker_categories.max() + 1)[speaker_categories],
    )
    return 100 * (experts.mT @ categories).max(2).sum(1) / len(speaker_categories)


def compute_gate_statistics(data: VowelData, cell: Cell, simulation: Simulation) -> dict[str, Any]:
    """Describe how each trained mixture divides its training tokens."""
    gate, model, params = simulation.gate, simulation.model, tree_take(simulation.solutions.params, 0)
    fraction = simulation.is_training / simulation.is_training.sum(1, keepdims=True)
    n_active = (np.einsum("rn,rne->re", fraction, gate) >= MIN_EXPERT_USAGE).sum(1)
    expert_size = (
        count_parameters(params["experts"]) + model.gate.get_output_weights(params["gate"]).size
    ) // model.n_experts
    winners = np.eye(model.n_experts)[gate.argmax(2)] * simulation.is_training[..., None]
    statistics = {
        "effective_parameters": count_parameters(params) - expert_size * (model.n_experts - n_active),
        "alive_experts": n_active,
        "gate_sharpness": (fraction * gate.max(2)).sum(1),
        "vowel_experts": _join_rows(_find_majority_experts(data, "vowel", winners))
        if cell.inputs == "formants"
        else "",
        "speaker_experts": "",
    }
    if cell.inputs == "speaker" and cell.table != 4:
        speaker_experts = _find_majority_experts(data, "speaker", winners)
        statistics["speaker_experts"] = _join_rows(speaker_experts)
        if data.has_categories:
            categories = data.table.groupby("speaker").category.first().cat.codes.to_numpy()
            statistics["purity"] = compute_purity(speaker_experts, categories)
    return statistics


def score_simulation(data: VowelData, cell: Cell, simulation: Simulation) -> pd.DataFrame:
    """Return each run's errors in percent, how it ended, and the statistics of its gate."""
    solutions, is_wrong = simulation.solutions, simulation.predictions != data.get_codes("vowel")
    speakers = np.array(data.get_labels("speaker"), object)
    with np.errstate(invalid="ignore"):
        columns = {
            "train_error": 100 * (is_wrong & simulation.is_training).sum(1) / simulation.is_training.sum(1),
            "test_error": 100 * (is_wrong & simulation.is_test).sum(1) / simulation.is_test.sum(1),
            "test_speakers": [
                " ".join(map(str, speakers[mask])) for mask in simulation.is_test @ data.get_indicators("speaker") > 0
            ],
            "loss": solutions.loss,
            "iterations": solutions.n_iterations,
            "evaluations": solutions.n_evaluations,
            "status": [Status(status).label for status in solutions.status],
            "parameters": count_parameters(tree_take(solutions.params, 0)),
        }
    return pd.DataFrame(columns | ({} if simulation.gate is None else compute_gate_statistics(data, cell, simulation)))
