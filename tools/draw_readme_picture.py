"""Draw docs/adaptation.png: `python tools/draw_readme_picture.py`."""

from pathlib import Path

from matplotlib.figure import Figure

import moejax
from moejax import plots

vowels = moejax.datasets.peterson_barney()
X, y, new = vowels[["f1", "f2", "speaker"]], vowels.vowel, vowels.speaker == 76
model = moejax.GaussianNetworkClassifier(group_column="speaker", random_state=0).fit(X[~new], y[~new])
figure = Figure((11, 4.2), layout="constrained")
left, right = figure.subplots(1, 2)
plots.vowel_chart(X[~new], y[~new], model, ax=left).set_title("75 speakers' vowels")
plots.adaptation(model.adapt(X[new]), X[new], ax=right).set_title("Adapted to a new child, without labels")
figure.savefig(Path(__file__).parents[1] / "docs/adaptation.png", dpi=90)
