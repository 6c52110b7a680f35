"""Adapting to a vowel speaker under default settings, beside Lobanov's method with QDA.

python benchmarks/vowel_adaptation.py [SECTION]      with MOEJAX_TEST_DATA set for `hillenbrand` and `onze`
"""

import os

from common import np, run_sections  # isort: skip
import pandas as pd
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import make_pipeline

import moejax
from moejax.data.splits import draw_rows


def print_errors(table, folds, word_list=True):
    """Percent error on held-out speakers under each way of adapting."""
    X, y, errors, rng = table[["f1", "f2", "speaker"]], table.vowel.to_numpy(), {}, np.random.default_rng(0)
    vowels = table.vowel.unique()
    for train, test in GroupKFold(folds).split(X, y, table.speaker):
        model = moejax.GaussianNetworkClassifier(group_column="speaker", random_state=0).fit(X.iloc[train], y[train])
        lobanov = make_pipeline(moejax.SpeakerNormaliser(group_column="speaker"), QuadraticDiscriminantAnalysis())
        lobanov.fit(X.iloc[train], y[train])
        new, truth = X.iloc[test], y[test]

        def record_errors(name, predictor, rows=slice(None), new=new, truth=truth):
            errors.setdefault(name, []).extend(predictor.predict(new[rows]) != truth[rows])

        record_errors("unadapted", model)
        record_errors("no labels", model.adapt(new))
        record_errors("Lobanov", lobanov)
        first = np.isin(truth, vowels[:3]) & ~table.iloc[test].duplicated(["speaker", "vowel"]).to_numpy()
        draws = {f"{k} labelled": draw_rows(new.speaker.to_numpy(), k, test[0]) for k in (1, 3, 10)}
        for name, known in {"first three vowels": first, **draws}.items():
            record_errors(name, model.adapt(new[known], truth[known]), ~known)
        for k in (1, 3):
            record_errors(f"{k} unlabelled", model.adapt(new[draws[f"{k} labelled"]]))
        for name, pair in (("first two", vowels[:2]), ("LOT and THOUGHT", ["LOT", "THOUGHT"])):
            if (rows := np.isin(truth, pair)).any():
                record_errors(f"{name}, unadapted", model, rows)
                record_errors(f"{name}, no labels", model.adapt(new[rows]), rows)
        for name, kept in (
            ("six vowels", rng.permutation(vowels)[:6]),
            ("first five", vowels[:5]),
        ) * word_list:
            rows = np.isin(truth, kept)
            record_errors(f"{name}, no labels", model.adapt(new[rows]), rows)
            record_errors(f"{name}, Lobanov", lobanov, rows)
    print("; ".join(f"{name} {100 * np.mean(each):.1f}" for name, each in errors.items()), flush=True)


def hillenbrand():
    """the data on which the defaults were chosen"""
    from tune_nowlan import load_development_data

    print_errors(load_development_data().table.astype({"vowel": str}), 19)


def peterson_barney():
    """each of the 76 speakers held out once"""
    print_errors(moejax.datasets.peterson_barney(), 76)


def onze():
    """five folds by speaker"""
    table = pd.read_csv(os.environ["MOEJAX_TEST_DATA"] + "/formants/onze.csv")
    print_errors(table.rename(columns={"F1_50": "f1", "F2_50": "f2"}), 5, word_list=False)


if __name__ == "__main__":
    run_sections({f.__name__: f for f in (hillenbrand, peterson_barney, onze)})
