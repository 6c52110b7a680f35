"""Nowlan and Hinton's tables: ablations, peers on the same splits, and other ways of scoring."""

from common import np, run_sections  # isort: skip
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits

from moejax.execution.mapping import map_runs
from moejax.experiments.nowlan import Config, Route, published
from moejax.experiments.nowlan.data import build_inputs, load_vowels
from moejax.experiments.nowlan.recipes import Cell
from moejax.experiments.nowlan.scoring import score_simulation
from moejax.experiments.nowlan.simulation import simulate
from moejax.experiments.nowlan.tables import list_runs

DATA = load_vowels()
LABELS = DATA.get_codes("vowel")
ABLATIONS = {
    "the recipe": Route(),
    "random experts": Route(pretraining_steps=0),
    "no annealing": Route(annealing=(), final_steps=1000),
    "a gate bias": Route(gate_output_bias=True),
    "range in kHz": Route(standardizes_range=False),
}


def simulate_cell(cell, config=Config()):
    return simulate(DATA, cell, list_runs(config, cell), config)


def ablations():
    """table 2's training error without each departure, 8 runs: speaker, category, category+range, range"""
    for name, route in ABLATIONS.items():
        cells = [Cell(2, inputs, "mixture", "replication") for inputs in published.INPUTS[1:]]
        config = Config(runs=8, seed=100, route=route)
        errors = [score_simulation(DATA, cell, simulate_cell(cell, config)).train_error.mean() for cell in cells]
        print(name, *(f"{error:.1f}" for error in errors), sep=" | ", flush=True)


def peers():
    """table 4's percent error of the tuned mixture; the peers get the same standardized log inputs"""
    for inputs in published.INPUTS:
        result, errors = simulate_cell(Cell(4, inputs, "mixture", "tuned")), {"ours": [], "QDA": [], "MLP": []}
        for is_test, predictions in zip(result.is_test, result.predictions, strict=True):
            is_training = ~DATA.table.speaker.isin(DATA.table.speaker[is_test]).to_numpy()
            name = "formants" if inputs == "speaker" else inputs
            x = build_inputs(DATA, name, "network", is_training[None], in_logs=True, standardizes_range=False).x[0]
            # One indicator is redundant, and would make QDA's covariances singular.
            x = np.delete(x, 2, 1) if "category" in inputs else x
            errors["ours"].append(np.mean((predictions != LABELS)[is_test]))
            for name, peer in (("QDA", QuadraticDiscriminantAnalysis()), ("MLP", MLPClassifier(max_iter=1000))):
                with threadpool_limits(1):
                    errors[name].append(
                        1 - peer.fit(x[is_training], LABELS[is_training]).score(x[is_test], LABELS[is_test])
                    )
        print(inputs, *(f"{name} {100 * np.mean(values):.1f}" for name, values in errors.items()), sep="; ", flush=True)


def _predict_in_three_ways(model, labels, params, inputs):
    expert_labels, samples = model.apply_experts(params, inputs.x).argmax(2), np.arange(len(labels))
    gate, posterior = (
        model.apply_gate(params, inputs.gate_x),
        model.compute_responsibilities(params, inputs._replace(y=labels)),
    )
    return model.predict(params, inputs).argmax(1), *(expert_labels[samples, p.argmax(1)] for p in (gate, posterior))


def scoring():
    """table 4's error: gate-weighted; the gate's top expert; the expert chosen by the target (no classifier)"""
    for inputs in ("formants", "category", "category+range", "range"):
        result = simulate_cell(Cell(4, inputs, "mixture", "replication"))
        batched = result.solutions.params, result.inputs
        predictions = map_runs(_predict_in_three_ways, (result.model, LABELS), batched, np.float32)
        errors = [100 * np.mean((labels != LABELS)[result.is_test]) for labels in predictions]
        print(inputs, *(f"{error:.1f}" for error in errors), sep=" | ", flush=True)


if __name__ == "__main__":
    run_sections({"ablations": ablations, "peers": peers, "scoring": scoring})
