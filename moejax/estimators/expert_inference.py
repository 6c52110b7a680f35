"""Inference from a fitted mixture of experts: criteria, coefficients, intervals and marginal effects."""

import copy
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from moejax.core.solver import Status
from moejax.core.tree import count_parameters, get_float_dtype, tree_stack, tree_take
from moejax.estimators import columns, validation
from moejax.estimators.expert_base import EncodedData, ExpertEstimator
from moejax.estimators.status import rank_models
from moejax.moe.model import MoEParams
from moejax.moe.networks import MLP
from moejax.moe.tree_gate import get_first_siblings
from moejax.training import moe_uncertainty
from moejax.training.model_selection import compute_criteria
from moejax.training.moe_coefficients import (
    Coefficients,
    compute_coefficients,
    count_free_parameters,
    get_link,
    get_natural_name,
)
from moejax.training.moe_fitting import MoEFit, Problem
from moejax.training.moe_stages import Stage
from moejax.training.standardization import count_aliased_quadratic_terms

#: With more parameters than this, standard errors come only from the bootstrap.
MAX_HESSIAN_PARAMETERS = 400


class InferenceMethods(ExpertEstimator):
    """Where a method takes `bootstrap`, `X`, `y` and `sample_weight` must be those of the fit."""

    # A classifier from a version 1 file has neither.
    standard_errors_: Coefficients | None = None
    n_aliased_parameters_ = 0

    @property
    def named_coef_(self) -> pd.DataFrame:
        """Linear experts' coefficients, with a row for each term and a column for each expert and any output."""
        table = self._tabulate()[0].query("part == 'expert'")
        wide = table.pivot(
            index="term", columns=[name for name in ("expert", "output") if name in table], values="estimate"
        )
        return wide.loc[table.term.unique()]

    def criteria(self, X: Any, y: Any, sample_weight: Any = None) -> dict[str, float]:
        """Return the `log_likelihood`, the number of identifiable `parameters`, `aic`, `bic`, `icl` and `entropy`.

        The entropy is that of the responsibilities, summed over rows or groups: 0 if the experts never overlap.
        """
        data = self._encode(X, y)
        weight = validation.check_sample_weight(sample_weight, data.batch.n_samples).astype(float)
        weighted = data._replace(batch=data.batch._replace(sample_weight=weight))
        log_joint = self._compute_log_joint(weighted)[0].astype(float)
        case_weight = weight if data.groups is None else np.ones(len(log_joint))
        log_joint -= self.scaling_.log_jacobian * weight.sum() / case_weight.sum()
        scores = special.logsumexp(log_joint, 1), log_joint.max(1), special.entr(special.softmax(log_joint, 1)).sum(1)
        n_parameters = count_free_parameters(self._get_model(), self.params_) - self.n_aliased_parameters_
        return compute_criteria(scores, case_weight, n_parameters, weight.sum())

    def sweep(self, X: Any, y: Any, n_experts: Iterable[Any] = range(1, 6), sample_weight: Any = None) -> pd.DataFrame:
        """Fit each number of experts. Each row has `criteria` and the `model`; by BIC, with collapsed fits last."""
        models = [clone(self).set_params(n_experts=count) for count in n_experts]
        self._fit_together([(model, X, y, sample_weight) for model in models], with_standard_errors=True)
        rows = [{"n_experts": model.n_experts} | model.criteria(X, y, sample_weight) for model in models]
        return rank_models(rows, models)

    def summary(self, X: Any = None, y: Any = None, sample_weight: Any = None, bootstrap: int = 0) -> pd.DataFrame:
        """Return a linear mixture's coefficients with standard errors, z and p.

        The gate's are relative to expert 0 or, in a tree, to each node's first sibling. A classifier's are relative to
        its first class. The errors come from the Hessian or from `bootstrap` refits. If any column is constant or
        determined by earlier ones, the table has the column `aliased`, and such a term has no estimate.
        """
        table, indices = self._tabulate()
        if bootstrap:
            errors = self.bootstrap(X, y, bootstrap, sample_weight).std().to_numpy()
        elif self.standard_errors_ is None:
            raise ValueError("This fit has no Hessian; pass X, y and bootstrap=200.")
        else:
            errors = np.array([self.standard_errors_[part][index] for part, index in indices])
        parts, estimates = table.part.to_numpy(), table.estimate.to_numpy()
        is_aliased, is_gate = np.isnan(estimates), parts == "gate"
        errors = np.where(is_aliased | (is_gate & (self.status_ == Status.SEPARATED.label)), np.nan, errors)
        with np.errstate(divide="ignore", invalid="ignore"):
            z = np.where(is_gate | (parts == "expert"), estimates / errors, np.nan)
        table = table.assign(std_error=errors, z=z, p=2 * special.ndtr(-np.abs(z)))
        return table.assign(aliased=is_aliased) if is_aliased.any() else table

    def confidence_intervals(
        self, X: Any = None, y: Any = None, sample_weight: Any = None, bootstrap: int = 0, coverage: float = 0.95
    ) -> pd.DataFrame:
        """Return each coefficient's `low` and `high`: Wald's interval, or the percentiles of `bootstrap` refits.

        Wald's interval for a scale or a probability is taken in logs or logits, so it stays in range.
        """
        validation.check_coverage(coverage)
        levels, table = np.array([1 - coverage, 1 + coverage]) / 2, self._tabulate()[0]
        if bootstrap:
            ends = self.bootstrap(X, y, bootstrap, sample_weight).quantile(levels).to_numpy()
            return table.assign(low=ends[0], high=ends[1])
        estimates, offsets = (
            table.estimate.to_numpy(),
            special.ndtri(levels)[:, None] * self.summary().std_error.to_numpy(),
        )
        ends = estimates + offsets
        for name in self.params_["family"]:
            rows, (inverse, link) = (table.part == get_natural_name(name)).to_numpy(), get_link(name)
            linked = link(estimates[rows])
            slope = (inverse(linked + 1e-5) - inverse(linked - 1e-5)) / 2e-5
            with np.errstate(over="ignore"):
                ends[:, rows] = inverse(linked + offsets[:, rows] / slope)
        return table.assign(low=ends[0], high=ends[1])

    def bootstrap(self, X: Any, y: Any, n_resamples: int = 200, sample_weight: Any = None) -> pd.DataFrame:
        """Refit to resamples of the rows or groups, as one batch.

        Returns:
            A row for each resample, with the experts matched to this model's, and a column for each row of `summary`.
        """
        (table, indices), model = self._tabulate(), self._get_model()
        refits = self._refit_resamples(X, y, sample_weight, n_resamples)
        draws = tree_stack([compute_coefficients(model, params, self.scaling_) for params in refits])
        values = np.transpose([draws[part][:, *index] for part, index in indices])
        labels = pd.MultiIndex.from_frame(table.drop(columns="estimate"))
        return pd.DataFrame(np.where(table.estimate.isna(), np.nan, values), columns=labels)

    def marginal_effects(self, X: Any, y: Any = None, sample_weight: Any = None, bootstrap: int = 0) -> pd.DataFrame:
        """Return each column's average effect on the prediction, through the experts and the gate together.

        For a number it is the derivative, and for a category the change from the first. A classifier has a row for the
        probability of each class. With `bootstrap` refits the table has a `std_error`.
        """
        check_is_fitted(self, "params_")
        X = columns.convert_foreign_frame(X)
        table = X if isinstance(X, pd.DataFrame) else pd.DataFrame(X).infer_objects()
        weight, contrasts = validation.check_sample_weight(sample_weight, len(table)), self._list_contrasts(table)

        def compute_effects(params: MoEParams) -> np.ndarray:
            model = copy.copy(self)
            model.params_ = params
            changes = (
                (model._compute_mean(high) - model._compute_mean(low)) / step for low, high, step in contrasts.values()
            )
            return np.ravel([np.average(change, 0, weight) for change in changes])

        outputs = getattr(self, "classes_", range(self.n_outputs_))
        effects = pd.MultiIndex.from_product([list(contrasts), outputs], names=["term", "output"]).to_frame(index=False)
        effects["effect"] = compute_effects(self.params_)
        if bootstrap:
            refits = self._refit_resamples(X, y, sample_weight, bootstrap)
            effects["std_error"] = np.std(list(map(compute_effects, refits)), 0, ddof=1)
        return effects.drop(columns="output") if getattr(self, "flat_target_", False) else effects

    def _list_contrasts(self, table: pd.DataFrame) -> dict[str, tuple[EncodedData, EncodedData, Any]]:
        """Return, for each effect, the data at two values of its column and the distance between those."""
        if self.designs_ is None:
            positions = sorted({*self.encoding_.positions, *self.gate_encoding_.positions})
            names, factors = [self._get_column_names()[position] for position in positions], ""
        else:
            names = [name for name in self.feature_names_in_ if name not in self._get_reserved_columns()]
            positions = [columns.find_column(table, name) for name in names]
            factors = " ".join(factor for design in self.designs_ for factor in design.categories)

        def encode_with(position: int, values: Any) -> EncodedData:
            changed = table.copy(deep=False)
            changed.isetitem(position, values)
            return self._encode(changed)

        contrasts, relative_step = {}, float(np.finfo(get_float_dtype(self.params_)).eps) ** (1 / 3)
        for name, position in zip(names, positions, strict=True):
            values = table.iloc[:, position]
            if values.dtype.kind in "iuf" and not re.search(rf"C\(`?{re.escape(name)}`?[,)]", factors):
                step = relative_step * (float(values.std(ddof=0)) or float(values.abs().max()) or 1.0)
                # One-sided at the ends, since a spline or a logarithm may be undefined beyond them.
                low, high = (values.astype(float) + side * step for side in (-1, 1))
                if values.nunique() > 1:
                    low, high = low.clip(lower=values.min()), high.clip(upper=values.max())
                contrasts[name] = (
                    encode_with(position, low),
                    encode_with(position, high),
                    (high - low).to_numpy()[:, None],
                )
            else:
                first, *others = values.drop_duplicates().sort_values()
                reference = encode_with(position, pd.Series(first, values.index, values.dtype))
                for level in others:
                    contrasts[f"{name}={level}"] = (
                        reference,
                        encode_with(position, pd.Series(level, values.index, values.dtype)),
                        1.0,
                    )
        return contrasts

    def _tabulate(self) -> tuple[pd.DataFrame, list[tuple[str, tuple]]]:
        """Return a row for each coefficient, with NaN for an aliased one, and each one's index in `Coefficients`."""
        check_is_fitted(self, "params_")
        if not (model := self._get_model()).is_linear:
            raise ValueError("Only linear experts behind a linear gate have coefficients; pass hidden=().")
        names, outputs = self._get_column_names(), getattr(self, "classes_", range(self.n_outputs_))
        parts = {"expert": (self.encoding_, self.scaling_.x), "gate": (self.gate_encoding_, self.scaling_.gate_x)}
        first_siblings, rows, indices = get_first_siblings(model.branching), [], []
        for part, values in compute_coefficients(model, self.params_, self.scaling_).items():
            terms, identified = [part], {0}
            if part in parts:
                terms, identified = (
                    ["intercept", *parts[part][0].get_feature_names(names)],
                    {0, *1 + parts[part][1].indices},
                )
            for (expert, output, term), value in np.ndenumerate(values):
                is_reference_class = part == "expert" and output == 0 and not model.family.is_regression
                if not is_reference_class and not (part == "gate" and first_siblings[expert] == expert):
                    label = None if part == "gate" and not model.family.is_regression else outputs[output]
                    rows.append((part, expert, label, terms[term], value if term in identified else np.nan))
                    indices.append((part, (expert, output, term)))
        table = pd.DataFrame(rows, columns=["part", "expert", "output", "term", "estimate"])
        return table.drop(columns="output") if getattr(self, "flat_target_", False) else table, indices

    def _restate_problem(self, X: Any, y: Any, sample_weight: Any) -> Problem:
        """Return the problem that was solved, starting from its solution. Raise unless these are the training data."""
        if X is None or y is None:
            raise ValueError("The bootstrap needs the training X and y.")
        log_likelihood, dtype = self.criteria(X, y, sample_weight)["log_likelihood"], get_float_dtype(self.params_)
        # Pruning changes the likelihood by up to the mixing proportion that it removes.
        tolerance = 1e-7 if dtype == np.float64 and self.n_experts_ == np.prod(self.n_experts) else 2e-3
        if abs(log_likelihood - self.log_likelihood_) > tolerance * (len(X) + abs(self.log_likelihood_)):
            raise ValueError(
                f"X, y and sample_weight are not the training data: their log-likelihood is {log_likelihood:.6g}, "
                f"but that of the fit was {self.log_likelihood_:.6g}."
            )
        batch, groups = self._encode(X, y)
        batch = batch._replace(sample_weight=validation.check_sample_weight(sample_weight, batch.n_samples))
        batch, groups = tree_take((batch, groups), batch.sample_weight > 0)
        batch = batch._replace(group_index=None if groups is None else pd.factorize(groups)[0])
        stages = (Stage(self._build_solver(self._get_model(), batch)),)
        return Problem(stages, batch, validation.get_init_seeds(self)[:1], dtype, self.params_)

    def _refit_resamples(self, X: Any, y: Any, sample_weight: Any, n_resamples: int) -> list[MoEParams]:
        if n_resamples < 2:
            raise ValueError(
                f"The bootstrap needs the training X and y, and at least two resamples; got {n_resamples}."
            )
        return moe_uncertainty.refit_resamples(self._restate_problem(X, y, sample_weight), n_resamples)

    def _set_fitted_attributes(self, fit: MoEFit, data: EncodedData, with_standard_errors: bool) -> None:
        super()._set_fitted_attributes(fit, data, with_standard_errors)
        model, self.n_aliased_parameters_, self.standard_errors_ = self._get_model(), 0, None
        if isinstance(model.expert, MLP) and model.expert.quadratic:
            n_units = (*model.expert.hidden_sizes, self.n_outputs_ - (not model.family.is_regression))[0]
            own_features = data.batch.x[:, : data.batch.n_features - model.n_shared_features]
            self.n_aliased_parameters_ = self.n_experts_ * n_units * count_aliased_quadratic_terms(own_features)
        if model.is_linear:
            coefficients = compute_coefficients(model, self.params_, self.scaling_)["expert"]
            coefficients = coefficients[:, 0] if getattr(self, "flat_target_", False) else coefficients
            self.intercept_, self.coef_ = coefficients[..., 0], coefficients[..., 1:]
            if with_standard_errors and count_parameters(self.params_) <= MAX_HESSIAN_PARAMETERS:
                self.standard_errors_ = moe_uncertainty.compute_hessian_errors(
                    model, self.params_, self.scaling_, data.batch, self.penalty
                )
