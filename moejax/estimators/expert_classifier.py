"""`MixtureOfExpertsClassifier`."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin

from moejax.estimators.expert_inference import InferenceMethods
from moejax.estimators.labels import check_labels, find_label_indices, index_labels
from moejax.moe import Categorical, Family


class MixtureOfExpertsClassifier(ClassifierMixin, InferenceMethods):
    """Softmax experts behind a softmax gate. Inputs are standardized for you.

    Args:
        n_experts: The number of experts, or a tuple such as `(2, 3)` for a tree of gates.
        expert_columns: The experts' inputs, by name or position; by default all. Text columns become indicators.
        gate_columns: The gate's inputs; by default all, or with groups those constant within each. `[]` gives
            constant mixing weights.
        group_column: The speaker or subject. A group's rows share an expert.
        shared_columns: Columns with one linear coefficient for all the experts.
        formula: The experts' terms, in place of `expert_columns`; see `from_formula`.
        gate_formula: The gate's.
        hidden: The units in each hidden layer of an expert.
        gate_hidden: The same for the gate.
        quadratic: Whether experts also see squares and products of their inputs.
        expert: An NNX or Linen module from `(n_samples, n_features)` to `(n_samples, n_classes)`,
            in place of the built-in expert.
        gate: Such a module with `n_experts` logits as outputs.
        penalty: Weight decay: `penalty / 2` times the squared weights is subtracted from the total log-likelihood.
        solver: `"auto"` or `"lbfgs"`, `"cg"`, or an Optax optimizer.
        batch_size: Rows in a minibatch, for an Optax optimizer; by default all.
        max_iter: The maximum number of evaluations for one initialization.
        tol: The norm of the mean gradient at which a run has converged; by default 1e-4.
        grow_from: Train this many experts first, then copy them up to `n_experts`. By default 1 if the gate
            lacks some of the experts' columns.
        prune: Whether experts with a mean mixing proportion under 0.001 are dropped.
        n_init: The number of initializations, all run at once; the best is kept.
        random_state: Seeds the initializations.
        dtype: float32 or float64; by default the narrowest that holds every column.

    Attributes:
        classes_: The classes.
        coef_: With `hidden=()`, the slopes relative to the first class, `(n_experts, n_classes, n_features)`.
        intercept_: Their intercepts.
        expert_usage_: Each expert's mean mixing proportion.
        log_likelihood_: The total over the training rows.
        status_: Why the best run stopped; `statuses_` has that of every run.
    """

    def __init__(
        self,
        n_experts: Any = 3,
        expert_columns: Any = None,
        gate_columns: Any = None,
        group_column: Any = None,
        *,
        shared_columns: Any = None,
        formula: str | None = None,
        gate_formula: str | None = None,
        hidden: Any = (16,),
        gate_hidden: Any = (),
        quadratic: bool = False,
        expert: Any = None,
        gate: Any = None,
        penalty: float = 1.0,
        solver: Any = "auto",
        batch_size: int | None = None,
        max_iter: int = 300,
        tol: float | None = None,
        grow_from: int | None = None,
        prune: bool = False,
        n_init: int = 2,
        random_state: Any = None,
        dtype: Any = None,
    ) -> None:
        self._store_parameters(locals())

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each class's probability."""
        return self._compute_mean(self._encode(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest class."""
        data = self._encode(X)
        class_index = self._predict("label", data) if data.groups is None else self._compute_mean(data).argmax(1)
        return self.classes_[class_index]

    def predict_experts(self, X: Any) -> np.ndarray:
        """Return each expert's own class probabilities, `(n_samples, n_experts, n_classes)`."""
        return self._compute_expert_means(self._encode(X))

    def _get_family(self) -> Family:
        return Categorical()

    def _encode_targets(self, y: Any, table: pd.DataFrame, training_weight: np.ndarray | None) -> np.ndarray:
        y = check_labels(y, len(table))
        if training_weight is not None:
            self.classes_ = index_labels(y[training_weight > 0])[0]
            self.n_outputs_ = len(self.classes_)
            if self.n_outputs_ < 2:
                raise ValueError("y has only one class; a classifier needs at least two.")
            y = y if training_weight.all() else np.where(training_weight > 0, y, self.classes_[:1])
        return find_label_indices(y, self.classes_, "y")[:, None].astype(np.float32)
