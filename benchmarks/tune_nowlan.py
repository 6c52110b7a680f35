"""Choose settings on Hillenbrand's vowels, which share no speaker with the paper's data. Needs MOEJAX_TEST_DATA."""

import os
from itertools import product

from common import run_sections  # isort: skip
import pandas as pd

from moejax.data.splits import draw_speakers
from moejax.datasets import read_hillenbrand
from moejax.experiments.nowlan import Config, Route, published, simulation
from moejax.experiments.nowlan.data import load_vowels
from moejax.experiments.nowlan.recipes import Cell
from moejax.experiments.nowlan.scoring import score_simulation
from moejax.experiments.nowlan.tables import list_runs

MONOPHTHONGS = ("iy", "ih", "eh", "ae", "uh", "ah", "aw", "oo", "uw", "er")
CANDIDATES = {
    "mixture": list(product((1, 3), (8.0, 30.0), (300.0, 1000.0, 2000.0, 5000.0))),
    "network": list(product((16, 48), ("tanh", "relu"), (0.2, 1.0, 4.0, 10.0))),
}


def load_development_data():
    """As like the paper's data as can be: its count of men, women and children, and ten vowels twice.

    The second token of a vowel is the same recording measured a fifth of the way through.
    """
    table = read_hillenbrand(os.environ["MOEJAX_TEST_DATA"] + "/formants/vowdata.dat")
    table = table[table.vowel.isin(MONOPHTHONGS)].replace({"category": {"boy": "child", "girl": "child"}})
    table = pd.concat([table, table.assign(f1=table.f1_20, f2=table.f2_20)])
    table = table[table[["f1", "f2"]].notna().all(axis=1).groupby(table.speaker).transform("all")]
    table = table[table.speaker.isin(draw_speakers(table, {"man": 33, "woman": 28, "child": 15}, seed=0))]
    return load_vowels(table.sort_values("vowel", key=lambda vowels: vowels.map(MONOPHTHONGS.index), kind="stable"))


def tuned():
    """sixteen candidates for each system and input, on the same splits"""
    data, config = load_development_data(), Config(runs=40, seed=1)
    for system, inputs in product(CANDIDATES, published.INPUTS):
        cell, errors = Cell(4, inputs, system, "tuned"), {}
        for settings in CANDIDATES[system]:
            result = simulation.simulate(data, cell, list_runs(config, cell), config, settings)
            errors[settings] = round(float(score_simulation(data, cell, result).test_error.mean()), 1)
        print(system, cell.gate_inputs, "best", min(errors, key=errors.get), errors, flush=True)


def held_out_route():
    """the replication recipe's table 4 under several routes: range, category+range, category"""
    data = load_development_data()
    for factor, steps, final_steps in ((2, 1000, 100), (2, 300, 30), (3.2, 400, 20), (4, 600, 20), (6, 600, 10)):
        config = Config(runs=10, seed=1, held_out_route=Route(annealing=((factor, steps),), final_steps=final_steps))
        cells = [Cell(4, inputs, "mixture", "replication") for inputs in ("range", "category+range", "category")]
        results = {cell: simulation.simulate(data, cell, list_runs(config, cell), config) for cell in cells}
        errors = [score_simulation(data, *result).test_error.mean() for result in results.items()]
        print(factor, steps, final_steps, *(f"{error:.1f}" for error in errors), flush=True)


def new_speaker():
    """the replication recipe's error for a new speaker, by the number of similar training speakers who vote"""
    data, config, cell = load_development_data(), Config(runs=30, seed=1), Cell(4, "speaker", "mixture", "replication")
    result = simulation.simulate(data, cell, list_runs(config, cell), config)
    for count in (1, 3, 5, 9, 15, 25):
        predictions = simulation.predict_new_speakers(data, cell, result, config.dtype, count)
        print(count, f"{score_simulation(data, cell, result._replace(predictions=predictions)).test_error.mean():.1f}")


if __name__ == "__main__":
    run_sections({"tuned": tuned, "held_out_route": held_out_route, "new_speaker": new_speaker})
