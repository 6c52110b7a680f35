"""What the expert classifier and regressor share: columns, groups, fitting and the gate."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import special
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
lazy import cloudpickle

from moejax import moe, optimize
from moejax.core.batch import Batch
from moejax.core.solver import Status, has_converged
from moejax.core.tree import get_float_dtype, tree_take
from moejax.data.limits import check_limit
from moejax.estimators import columns, formulas, validation
from moejax.estimators.encoding import choose_table_dtype
from moejax.estimators.expert_columns import ColumnMethods
from moejax.estimators.sklearn_private import NON_NEGATIVE_REAL, POSITIVE_INTEGER, HasMethods, StrOptions
from moejax.estimators.status import report_status
from moejax.moe import growth
from moejax.training.aggregation import sum_by_label
from moejax.training.histories import get_loss_curve
from moejax.training.moe_fitting import MoEFit, Problem, solve_problems
from moejax.training.moe_prediction import compute_log_densities, predict_samples
from moejax.training.moe_stages import Stage, resize_solver
from moejax.training.standardization import Scaling

#: The parameters that hold code. They are shared by clones, pickled by value, and left out of model files.
CODE_PARAMETERS = ("solver", "expert", "gate", "family")
#: With several experts, EM's Newton matrices cost more than L-BFGS beyond this many features.
MAX_EM_FEATURES = 64


class EncodedData(NamedTuple):
    """Standardized samples, and each one's group as text."""

    batch: Batch
    groups: np.ndarray | None


class ExpertEstimator(ColumnMethods):
    """A subclass defines the target, and its docstring documents the parameters."""

    _parameter_constraints: ClassVar[dict] = {
        "n_experts": [POSITIVE_INTEGER, tuple, list],
        "formula": [str, None],
        "gate_formula": [str, None],
        "expert": [callable, None],
        "gate": [callable, None],
        "quadratic": ["boolean"],
        "penalty": [NON_NEGATIVE_REAL],
        "solver": [StrOptions({"auto", "em", "lbfgs", "cg"}), HasMethods(["init", "update"])],
        "batch_size": [POSITIVE_INTEGER, None],
        "max_iter": [POSITIVE_INTEGER],
        "tol": [NON_NEGATIVE_REAL, None],
        "grow_from": [POSITIVE_INTEGER, None],
        "prune": ["boolean"],
        "n_init": [POSITIVE_INTEGER],
        "random_state": ["random_state"],
    }
    n_shared_features_ = 0

    @classmethod
    def from_formula(
        cls, formula: str, data: Any, gate: Any = None, *, sample_weight: Any = None, **parameters: Any
    ) -> Self:
        """Fit the model that formulas describe. Its methods then take data frames with the formulas' columns.

        Args:
            formula: Such as `"y ~ x + I(x**2) + C(site)"`. Its functions come from a fixed list.
            data: The data frame.
            gate: The gate's terms, such as `"~ w"`; by default constant mixing weights.
            sample_weight: A row of weight 3 counts as three copies.
            **parameters: Any other parameters of the estimator. `shared_columns` may name terms.

        Returns:
            The fitted estimator.
        """
        data, response = columns.convert_foreign_frame(data), formulas.split_formula(formula)[0]
        if response is None:
            raise ValueError(f"The formula needs a response, as in 'y ~ x'; got {formula!r}.")
        estimator = cls(formula=formula, gate_formula=gate, **parameters)
        return estimator.fit(data, formulas.evaluate_response(response, data), sample_weight)

    def _get_code_parameters(self) -> dict[str, Any]:
        """Return the parameters that hold objects with code of their own."""
        values = {name: getattr(self, name, None) for name in CODE_PARAMETERS}
        return {name: value for name, value in values.items() if not isinstance(value, str | None)}

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Store the constructor's arguments unchanged, as scikit-learn requires."""
        self.__dict__.update({name: arguments[name] for name in self._get_param_names()})

    def __sklearn_clone__(self) -> Self:
        # scikit-learn would copy an Optax optimizer, which is a named tuple, as a plain tuple and fail.
        code = self._get_code_parameters()
        without_code = copy.copy(self)
        without_code.__dict__.update(dict.fromkeys(code))
        return BaseEstimator.__sklearn_clone__(without_code).set_params(**code)

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        duplicate.__dict__.update(vars(self))
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        # Optax optimizers are closures, and modules may hold lambdas, which plain pickle refuses.
        state = dict(super().__getstate__())
        code = {name: state.pop(name) for name in self._get_code_parameters()}
        return state | ({"_pickled_code": cloudpickle.dumps(code)} if code else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        code = cloudpickle.loads(state.pop("_pickled_code")) if "_pickled_code" in state else {}
        super().__setstate__(state | code)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Run all `n_init` initializations and keep the best. A row of weight 3 counts as three copies."""
        self._fit_together([(self, X, y, sample_weight)], with_standard_errors=True)
        return self

    def adapt(self, X: Any, y: Any) -> Self:
        """Return a new estimator in which each group of `X` uses the experts that its labelled rows point to."""
        if self.group_column is None:
            raise ValueError("adapt needs a model fitted with a group_column, whose experts are kinds of group.")
        evidence = self._compute_evidence(self._encode(X, y))
        adapted = copy.copy(self)
        adapted.evidence_ = self.evidence_ | evidence
        adapted.adapted_groups_ = list(dict.fromkeys([*self.adapted_groups_, *evidence]))
        return adapted

    def gate_proba(self, X: Any) -> np.ndarray:
        """Return each row's mixing proportions `(n_samples, n_experts)`; for a known group, given its labelled rows."""
        return self._compute_mixing(self._encode(X))

    def responsibilities(self, X: Any, y: Any) -> np.ndarray:
        """Return each expert's posterior probability for each row, given these targets. A group's rows share theirs."""
        log_joint, case_index = self._compute_log_joint(self._encode(X, y))
        return special.softmax(log_joint, 1)[case_index]

    def log_density(self, X: Any, y: Any) -> np.ndarray:
        """Return the log of the predictive density, or probability, of each row's target."""
        data = self._encode(X, y)
        log_densities = compute_log_densities(self._get_model(), self.params_, data.batch)
        return special.logsumexp(log_densities, 1, self._compute_mixing(data)) - self.scaling_.log_jacobian

    # What a subclass defines.

    def _get_family(self) -> moe.Family:
        raise NotImplementedError

    def _encode_targets(self, y: Any, table: pd.DataFrame, training_weight: np.ndarray | None) -> np.ndarray:
        """Return the targets as numbers, `(n_samples, n_targets)`. `training_weight` is `None` after fitting."""
        raise NotImplementedError

    def _get_model_options(self) -> dict[str, Any]:
        return {"n_shared_features": self.n_shared_features_}

    # Fitting.

    def _build_model(self) -> moe.MixtureOfExperts:
        """Return the architecture before any pruning."""
        expert = moe.MLP(self.n_outputs_, self.hidden, quadratic=self.quadratic) if self.expert is None else self.expert
        gate = moe.MLP(self._count_experts(), self.gate_hidden) if self.gate is None else self.gate
        options = self._get_model_options()
        return moe.MixtureOfExperts(self.n_experts, expert, gate, self._get_family(), **options)

    def _count_experts(self) -> int:
        return int(np.prod(self.n_experts))

    def _get_model(self) -> moe.MixtureOfExperts:
        """Return the architecture of `params_`."""
        model = self._build_model()
        return model if self.n_experts_ == model.n_experts else growth.prune_model(model, self.kept_experts_)

    def _build_solver(self, model: moe.MixtureOfExperts, batch: Batch) -> Any:
        is_linear_regression = model.is_linear and model.family.is_regression
        is_narrow = model.n_experts == 1 or max(batch.n_features, batch.gate_x.shape[1]) <= MAX_EM_FEATURES
        solver: Any
        if not isinstance(self.solver, str):
            solver = optimize.OptaxSolver(self.solver, model, batch_size=self.batch_size)
        elif self.batch_size is not None:
            raise ValueError("batch_size needs an Optax optimizer as the solver.")
        elif self.solver == "em" and not is_linear_regression:
            raise ValueError("EM needs a regression with linear experts and a linear gate.")
        elif self.solver == "em" or (self.solver == "auto" and is_linear_regression and is_narrow):
            solver = moe.EM(model)
        else:
            solver = optimize.ConjugateGradient(model) if self.solver == "cg" else optimize.LBFGS(model)
        tol = solver.tol if self.tol is None else self.tol
        return replace(solver, penalty=float(self.penalty), tol=float(tol), max_steps=self.max_iter)

    def _build_stages(self, solver: Any) -> tuple[Stage, ...]:
        is_tree = len(solver.model.branching) > 1
        if is_tree and (self.prune or self.grow_from):
            raise ValueError(f"A tree of n_experts={self.n_experts} can be neither pruned nor grown.")
        if self.grow_from is None:
            # Behind a gate that lacks their columns, random classifiers each specialize in a few classes. Copies of
            # one trained classifier divide the rows by what the gate does see.
            is_gate_blind = not set(self.encoding_.positions) <= set(self.gate_encoding_.positions)
            can_grow = solver.model.n_experts > 1 and not is_tree and self.gate is None and self.group_column is None
            starts_from_copies = is_gate_blind and can_grow and not solver.model.family.is_regression
            return (Stage(resize_solver(solver, 1)), Stage(solver)) if starts_from_copies else (Stage(solver),)
        if self.grow_from >= self.n_experts:
            raise ValueError(f"grow_from={self.grow_from} must be less than n_experts={self.n_experts}.")
        return Stage(resize_solver(solver, self.grow_from)), Stage(solver)

    def _check_size(self, model: moe.MixtureOfExperts, column_names: Any) -> None:
        check_limit("experts", model.n_experts)
        if model.family.is_regression and model.is_linear:
            check_limit("columns of a linear regression", sum(self.encoding_.get_widths()))
        for encoding in (
            (self.encoding_, self.gate_encoding_) if model.family.is_regression and model.n_experts > 1 else ()
        ):
            for position, levels in zip(*encoding, strict=True):
                quantity = "categories in a column of a regression with several experts"
                check_limit(quantity, len(levels or ()), f"column {column_names[position]!r} has")

    def _build_problem(self, X: Any, y: Any, sample_weight: Any) -> tuple[Problem, EncodedData]:
        """Validate everything, fit the encodings and the scaling, and describe the fit."""
        self._validate_params()
        seeds, table = validation.get_init_seeds(self), self._check_table(X, reset=True)
        weight, groups = (
            validation.check_sample_weight(sample_weight, len(table)),
            columns.get_groups(table, self.group_column),
        )
        targets = self._encode_targets(y, table, weight)
        if not weight.all():
            table = columns.select_rows(table, weight > 0)
            targets, groups, weight = tree_take((targets, groups, weight), weight > 0)
        if np.ceil(weight).sum() < self._count_experts():
            raise ValueError(f"n_experts={self.n_experts} needs at least as many rows, but n_samples={len(table)}.")
        is_shared, self.n_shared_features_ = self._fit_encodings(table, groups), 0
        model = self._build_model()
        self._check_size(model, table.columns)

        dtype = choose_table_dtype(self.dtype, table, self.encoding_, self.gate_encoding_)
        batch = self._encode_features(table, dtype)._replace(y=targets, sample_weight=weight)
        self.scaling_ = Scaling.fit(model, batch, self.penalty > 0, is_shared)
        self.n_shared_features_ = int(is_shared[self.scaling_.x.indices].sum())
        batch = self.scaling_.transform(batch)._replace(group_index=None if groups is None else pd.factorize(groups)[0])
        model = self._build_model()
        self._check_module_outputs(model, batch)
        solver = self._build_solver(model, batch)
        if (
            isinstance(solver, moe.EM)
            and model.n_experts == 1
            and isinstance(model.family, moe.Gaussian | moe.Poisson | moe.Binomial)
        ):
            seeds = seeds[:1]  # The loss is convex.
        return Problem(self._build_stages(solver), batch, seeds, dtype), EncodedData(batch, groups)

    def _check_module_outputs(self, model: moe.MixtureOfExperts, batch: Batch) -> None:
        modules = (
            ("expert", model.expert_network, batch.x[:, model.n_shared_features :], self.n_outputs_),
            ("gate", model.gate_network, batch.gate_x, model.n_experts),
        )
        for name, network, x, expected in modules:
            if not isinstance(network, moe.MLP):
                params = network.init_copies(np.random.default_rng(0), 1, x.shape[1], np.float32)
                if (n_outputs := network.count_outputs(params, x.shape[1])) != expected:
                    raise ValueError(
                        f"The {name} module gives {n_outputs} outputs for each row, but {expected} are needed."
                    )

    @staticmethod
    def _fit_together(jobs: Sequence[tuple], with_standard_errors: bool = False) -> None:
        """Fit each `(estimator, X, y, sample_weight)`, as one batch."""
        problems, datasets = zip(*(estimator._build_problem(*data) for estimator, *data in jobs), strict=True)
        for (estimator, *_), problem, data, fit in zip(jobs, problems, datasets, solve_problems(problems), strict=True):
            solver, status = problem.solver, int(fit.best.status)
            # The step limit is the usual end of a network's training, and of any minibatch run.
            expects_convergence = solver.model.is_linear and solver.batch_size is None
            if status != Status.STEP_LIMIT or expects_convergence:
                report_status(estimator, status, solver.tol)
            estimator._set_fitted_attributes(fit, data, with_standard_errors)

    def _set_fitted_attributes(self, fit: MoEFit, data: EncodedData, with_standard_errors: bool) -> None:
        best, keep = fit.best, growth.get_active_experts(fit.usage) if self.prune else list(range(len(fit.usage)))
        self.params_ = growth.prune(self._build_model(), best.params, keep)[1]
        self.kept_experts_, self.n_experts_ = keep, len(keep)
        self.expert_usage_ = fit.usage[keep] / fit.usage[keep].sum()
        self.log_likelihood_ = (
            fit.log_likelihood - float(data.batch.sample_weight.sum(dtype=float)) * self.scaling_.log_jacobian
        )
        self.n_iter_, self.loss_curve_ = int(best.n_iterations), get_loss_curve(best)
        self.status_, self.statuses_ = Status(best.status).label, [Status(status).label for status in fit.statuses]
        self.converged_ = bool(has_converged(best.status))
        self.evidence_ = self._compute_evidence(data)
        self.adapted_groups_: list[str] = []

    # Evaluating a fitted model.

    def _encode(self, X: Any, y: Any = None) -> EncodedData:
        check_is_fitted(self, "params_")
        table = self._check_table(X, reset=False, adapted_groups=self.adapted_groups_)
        targets = None if y is None else self._encode_targets(y, table, None)
        batch = self._encode_features(table, get_float_dtype(self.params_))._replace(
            y=targets, sample_weight=np.ones(len(table))
        )
        return EncodedData(self.scaling_.transform(batch), columns.get_groups(table, self.group_column))

    def _predict(self, name: str, data: EncodedData) -> np.ndarray:
        return predict_samples(name, self._get_model(), self.params_, data.batch)

    def _compute_evidence(self, data: EncodedData) -> dict[str, np.ndarray]:
        """Return each expert's total log density of each group's rows."""
        if data.groups is None:
            return {}
        group_index, names = pd.factorize(data.groups)
        log_densities = compute_log_densities(self._get_model(), self.params_, data.batch)
        totals = sum_by_label(group_index, data.batch.sample_weight.astype(float), log_densities, len(names))
        return dict(zip(names, totals, strict=True))

    def _compute_log_joint(self, data: EncodedData) -> tuple[np.ndarray, Any]:
        """Return `log p(expert, targets)` of each row or group, and the index of each row's."""
        log_gate = self._predict("log_gate", data)
        if data.groups is None:
            return log_gate + compute_log_densities(self._get_model(), self.params_, data.batch), slice(None)
        group_index = pd.factorize(data.groups)[0]
        first_rows = np.unique(group_index, return_index=True)[1]
        return log_gate[first_rows] + list(self._compute_evidence(data).values()), group_index

    def _compute_mixing(self, data: EncodedData) -> np.ndarray:
        log_gate = self._predict("log_gate", data)
        if data.groups is not None:
            # The last row serves groups that the model has not seen.
            evidence = np.array([*self.evidence_.values(), np.zeros(self.n_experts_)])
            evidence -= evidence.max(1, keepdims=True)
            log_gate += evidence[pd.Index(list(self.evidence_)).get_indexer(data.groups)]
        return special.softmax(log_gate, 1)

    def _unscale_targets(self, values: np.ndarray) -> np.ndarray:
        return (values * self.scaling_.y.std + self.scaling_.y.mean).astype(values.dtype, copy=False)

    def _compute_expert_means(self, data: EncodedData) -> np.ndarray:
        """Return `(n_samples, n_experts, n_outputs)` in the user's units."""
        return self._unscale_targets(self._predict("expert_means", data))

    def _compute_mean(self, data: EncodedData) -> np.ndarray:
        if data.groups is not None:
            return np.einsum("ne,neo->no", self._compute_mixing(data), self._compute_expert_means(data))
        return self._unscale_targets(self._predict("prediction", data))
