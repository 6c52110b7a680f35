"""`GaussianMixture`: scikit-learn's interface to batched EM."""

import copy
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, DensityMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from moejax.core.blocks import iterate_chunks
from moejax.core.solver import Status, has_converged
from moejax.core.tree import tree_take
from moejax.data.limits import check_limit
from moejax.estimators import gmm_parameters, validation
from moejax.estimators.columns import convert_foreign_frame
from moejax.estimators.sklearn_private import NON_NEGATIVE_INTEGER, NON_NEGATIVE_REAL, POSITIVE_INTEGER, StrOptions
from moejax.estimators.status import rank_models, report_status
from moejax.gmm.distribution import COVARIANCE_TYPES, GMMParams, has_matrix_covariance
from moejax.gmm.em import EM
from moejax.gmm.initialization import INIT_METHODS
from moejax.training import gmm_inference
from moejax.training.gmm_batching import FitRequest, PendingFit, run_fits
from moejax.training.gmm_fitting import Datasets, GMMConfig, GMMFits, fit_mixtures
from moejax.training.model_selection import compute_criteria, draw_bootstrap_weights, summarize_likelihood_ratios

_STATUS_LABELS = np.array([status.label for status in Status])


class GaussianMixture(DensityMixin, BaseEstimator):
    """A Gaussian mixture with the parameters, methods and attributes of scikit-learn's.

    `X` may hold NaN, which is marginalized, and may be a memory map of any size.

    Args:
        n_components: The number of Gaussians.
        covariance_type: `"full"`, `"tied"`, `"diag"` or `"spherical"`.
        tol: EM stops when the mean log-likelihood changes by less.
        reg_covar: Added to every variance. By default a floor that follows each column's scale.
        max_iter: The maximum number of iterations for one initialization.
        n_init: The number of initializations, all run at once. A failed or collapsed one never beats a sound one.
        init_params: `"kmeans"`, `"k-means++"`, `"random_from_data"` or `"random"`.
        weights_init: Initial weights.
        means_init: Initial means.
        precisions_init: Initial precisions, in the shape of `precisions_`.
        random_state: Seeds the initializations and `sample`.
        warm_start: Whether `fit` continues from the last fit.
        verbose: Accepted and unused; see `moejax.show_progress` and `lower_bounds_`.
        verbose_interval: Accepted and unused.
        dtype: float32 or float64; by default the input's.

    Attributes:
        status_: Why the best run stopped.
        statuses_: The same for every run.
    """

    _parameter_constraints: ClassVar[dict] = {
        "n_components": [POSITIVE_INTEGER],
        "covariance_type": [StrOptions(set(COVARIANCE_TYPES))],
        "tol": [NON_NEGATIVE_REAL],
        "reg_covar": [NON_NEGATIVE_REAL, None],
        "max_iter": [NON_NEGATIVE_INTEGER],
        "n_init": [POSITIVE_INTEGER],
        "init_params": [StrOptions(set(INIT_METHODS))],
        "weights_init": ["array-like", None],
        "means_init": ["array-like", None],
        "precisions_init": ["array-like", None],
        "random_state": ["random_state"],
        "warm_start": ["boolean"],
        "verbose": ["verbose"],
        "verbose_interval": [POSITIVE_INTEGER],
    }
    weights_: np.ndarray
    means_: np.ndarray
    covariances_: np.ndarray
    precisions_: np.ndarray
    precisions_cholesky_: np.ndarray
    lower_bound_: float
    status_: str

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float = 1e-6,
        reg_covar: float | None = None,
        max_iter: int = 1000,
        n_init: int = 1,
        init_params: str = "kmeans",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        dtype: Any = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.dtype = dtype

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))  # A thousand calls of `clone` would outlast a thousand fits.
        duplicate.__dict__.update(vars(self))
        return duplicate

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit by EM. A row of weight 3 counts as three copies."""
        self._fit_together([(self, X, y, sample_weight)])
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Fit, and return each row's likeliest component."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def fit_many(self, datasets: Sequence[Any], sample_weights: Sequence[Any] | None = None) -> list[Self]:
        """Return a fitted copy for each data set, equal to what `fit` gives for it alone.

        The data sets may differ in length. One that fails does not stop the others: see each `status_`.
        """
        if len(datasets) == 0 or (sample_weights is not None and len(sample_weights) != len(datasets)):
            raise ValueError("fit_many needs at least one data set and, if weighted, an array of weights for each.")
        check_limit("runs", len(datasets) * self.n_init)
        datasets = [convert_foreign_frame(dataset) for dataset in datasets]
        template, sizes = clone(self), np.array([len(dataset) for dataset in datasets])
        X = pd.concat(datasets) if isinstance(datasets[0], pd.DataFrame) else np.concatenate(datasets)
        if X.shape[1:] != np.shape(datasets[0])[1:]:
            raise ValueError("The data sets must all have the same columns.")
        weights: list[Any] = [None] * len(sizes)
        if sample_weights is not None:
            weights = list(map(validation.check_sample_weight, sample_weights, sizes.tolist(), strict=True))
        data = template._check_datasets(X, None if sample_weights is None else np.concatenate(weights), sizes)
        n_components, seeds = np.full(len(sizes), self.n_components), validation.get_init_seeds(self)
        initial_params = gmm_parameters.check_initial_params(template)
        fits = fit_mixtures(data, self._get_config(), n_components, np.arange(len(sizes)), seeds, initial_params)
        if n_unconverged := np.count_nonzero(~has_converged(fits.best.status)):
            message = f"{n_unconverged} of {len(sizes)} fits did not converge; see each status_."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return template._set_fitted_attributes(fits, [copy.copy(template) for _ in sizes], weights)

    def sweep(
        self,
        X: Any,
        n_components: Iterable[int] = range(1, 9),
        covariance_types: Iterable[str] = COVARIANCE_TYPES,
        sample_weight: Any = None,
    ) -> pd.DataFrame:
        """Fit every size and covariance type. Each row has `aic`, `bic`, `icl`, `entropy` and the `model`.

        Lower is better. Rows are sorted by BIC, with collapsed and failed fits last.
        """
        sizes, rows, fitted = list(n_components), [], []
        for covariance_type in covariance_types:
            template = clone(self).set_params(covariance_type=covariance_type, n_components=min(sizes))
            template._validate_params()
            data = template.set_params(n_components=max(sizes))._check_datasets(X, sample_weight)
            fits = fit_mixtures(data, template._get_config(), sizes, [0] * len(sizes), validation.get_init_seeds(self))
            models = [copy.copy(template).set_params(n_components=size) for size in sizes]
            fitted += template._set_fitted_attributes(
                fits, models, [None if sample_weight is None else data.weight] * len(sizes)
            )
            for index, model in enumerate(models):
                # The padded parameters are scored, so that every size shares one compiled program.
                criteria = model._compute_criteria(
                    tree_take(fits.best.params, index), data.x, data.has_missing, data.weight
                )
                rows.append({"covariance_type": covariance_type, "n_components": model.n_components} | criteria)
        return rank_models(rows, fitted)

    def bootstrap(self, X: Any, n_resamples: int = 100, sample_weight: Any = None) -> list[Self]:
        """Refit this mixture to resamples of the rows, with the components matched to its own.

        `sample_weight` defaults to the weights of the fit. A model file does not keep those.
        """
        check_is_fitted(self)
        check_limit("runs", n_resamples)
        if sample_weight is None and self.is_weighted_:
            sample_weight = getattr(self, "_training_weight", None)
            if sample_weight is None or len(sample_weight) != len(X):
                raise ValueError("This mixture was fitted with sample_weight. Pass the weights of these rows too.")
        weight = validation.check_sample_weight(sample_weight, len(X))
        refit = clone(self).set_params(
            weights_init=self.weights_, means_init=self.means_, precisions_init=self.precisions_
        )
        generator, models = np.random.default_rng(validation.get_base_seed(self.random_state)), []
        for chunk in iterate_chunks(n_resamples, (8 << 20) // (len(X) * self.n_features_in_)):
            weights = [draw_bootstrap_weights(weight, generator) for _ in range(chunk.start, chunk.stop)]
            models += [model.matched_to(self) for model in refit.fit_many([X] * len(weights), weights)]
            for model in models[chunk]:
                model._training_weight = None  # Keeping each resample would cost n_samples values.
        return models

    def likelihood_ratio_test(self, X: Any, n_components: int | None = None, n_replicates: int = 200) -> pd.Series:
        """Test this number of components against a larger one, by the parametric bootstrap.

        Args:
            X: The rows to which this mixture was fitted, without weights.
            n_components: The alternative; by default one more.
            n_replicates: The data sets drawn from this mixture. All are refitted at both sizes, as `X` is.

        Returns:
            The `statistic`, twice the gain in log-likelihood; its `p`; and the statistics of the `replicates`.
        """
        x, seed = self._check_samples(X), validation.get_base_seed(self.random_state)
        sizes = self.n_components, validation.check_alternative(self, self.n_components, n_components, n_replicates)
        if self.is_weighted_:
            raise ValueError("The test needs a fit without sample_weight; repeat the rows instead.")
        params, generator, statistics = self._get_params_of_fit(), np.random.default_rng(seed), []

        def draw_dataset(index: int) -> np.ndarray:
            if index == 0:
                return x
            draws = gmm_inference.draw_samples(params, int(generator.integers(2**31)), len(x))[0]
            return np.where(np.isnan(x), np.nan, generator.permutation(draws))

        template = clone(self).set_params(weights_init=None, means_init=None, precisions_init=None, random_state=seed)
        for chunk in iterate_chunks(1 + n_replicates, (8 << 20) // x.size):
            datasets = list(map(draw_dataset, range(chunk.start, chunk.stop)))
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                null, alternative = (template.set_params(n_components=size).fit_many(datasets) for size in sizes)
            gains = [
                b.lower_bound_ - a.lower_bound_ if b.status_ != "collapsed" else 0
                for a, b in zip(null, alternative, strict=True)
            ]
            statistics += [2 * len(x) * gain for gain in gains]
        return pd.Series(summarize_likelihood_ratios(np.array(statistics)))

    def matched_to(self, reference: GaussianMixture) -> Self:
        """Return a copy whose components are in the order of the most similar ones in `reference`."""
        if (reference.covariance_type, reference.means_.shape) != (self.covariance_type, self.means_.shape):
            raise ValueError("Only mixtures with the same covariance type, components and columns can be matched.")
        order, matched = (
            gmm_inference.match_components(reference._get_params_of_fit(), self._get_params_of_fit()),
            copy.copy(self),
        )
        for name in gmm_parameters.get_component_attributes(self.covariance_type):
            setattr(matched, name, getattr(self, name)[order])
        return matched

    def score_samples(self, X: Any) -> np.ndarray:
        """Return each row's log density."""
        return self._score(X, "log_density")

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the mean log density."""
        scores = self.score_samples(X).astype(float)
        weight = validation.check_sample_weight(sample_weight, len(scores))
        return float(np.average(scores[weight > 0], weights=weight[weight > 0].astype(float)))

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's likeliest component."""
        return self._score(X, "component").astype(int)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each component's responsibility for each row."""
        return self._score(X, "responsibilities")

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Draw rows, and return them with their components."""
        check_is_fitted(self)
        if n_samples < 1:
            raise ValueError(f"Invalid value for 'n_samples': {n_samples}. The sampling requires at least one sample.")
        seed = validation.get_local_seed(self.random_state)
        return gmm_inference.draw_samples(self._get_params_of_fit(), seed, n_samples)

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        """Return Akaike's information criterion; lower is better."""
        return self._compute_criterion("aic", X, sample_weight)

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        """Return the Bayesian information criterion; lower is better."""
        return self._compute_criterion("bic", X, sample_weight)

    def icl(self, X: Any, sample_weight: Any = None) -> float:
        """Return BIC with each row assigned to its likeliest component, which also penalizes overlap."""
        return self._compute_criterion("icl", X, sample_weight)

    @staticmethod
    def _fit_together(jobs: Sequence[tuple]) -> None:
        """Fit each `(estimator, X, y, sample_weight)`, in one batch for each configuration."""
        run_fits([model._start_fit(X, weight) for model, X, _, weight in jobs])

    def _start_fit(self, X: Any, sample_weight: Any) -> PendingFit[None]:
        is_warm = self.warm_start and hasattr(self, "converged_")
        data = self._check_datasets(X, sample_weight, reset=not is_warm)
        initial_params = self._get_params_of_fit() if is_warm else gmm_parameters.check_initial_params(self)
        if initial_params.means is not None and len(initial_params.means) != self.n_components:
            raise ValueError(f"warm_start needs the {len(initial_params.means)} components of the last fit.")
        config, seeds = self._get_config(-self.lower_bound_ if is_warm else np.inf), validation.get_init_seeds(self)
        fits = yield FitRequest(data, config, np.array([self.n_components]), seeds, initial_params)
        self._check_status(fits.best.status[0])
        self._set_fitted_attributes(fits, [self], [None if sample_weight is None else data.weight])

    def _get_config(self, initial_loss: float = np.inf) -> GMMConfig:
        solver = EM(
            self.covariance_type,
            reg_covar=self.reg_covar,
            tol=self.tol,
            max_steps=self.max_iter,
            initial_loss=initial_loss,
        )
        return GMMConfig(solver, self.init_params)

    def _check_status(self, status: int) -> None:
        if status == Status.NON_FINITE:
            raise ValueError(
                "Fitting the mixture model failed because some components have ill-defined empirical covariance "
                "in every initialization. Decrease n_components, leave reg_covar at None, or use float64."
            )
        if self.max_iter > 0:
            report_status(self, status, self.tol)

    def _check_finite(self, x: np.ndarray, is_collective: bool = False) -> bool:
        """Return whether `x` has missing values."""
        return validation.check_finite(
            x, getattr(self, "feature_names_in_", None), allow_nan=True, is_collective=is_collective
        )

    def _check_datasets(self, X: Any, sample_weight: Any, sizes: Any = None, reset: bool = True) -> Datasets:
        self._validate_params()
        check_limit("components", self.n_components)
        x = validation.check_numeric_array(self, convert_foreign_frame(X), reset=reset, min_samples=2)
        is_full = has_matrix_covariance(self.covariance_type)
        check_limit("columns of a Gaussian with a full covariance" if is_full else "feature columns", x.shape[1])
        weight, has_missing = (
            validation.check_sample_weight(sample_weight, len(x)),
            self._check_finite(x, is_collective=True),
        )
        sizes = np.array([len(x)]) if sizes is None else sizes
        counts = sizes if sample_weight is None else np.add.reduceat(np.ceil(weight), np.cumsum(sizes) - sizes)
        if counts.min() < self.n_components:
            location = f" in data set {counts.argmin()}" if len(sizes) > 1 else ""
            raise ValueError(
                f"Expected n_samples >= n_components but got n_components = {self.n_components}, "
                f"n_samples = {int(counts.min())}{location}"
            )
        for column in range(x.shape[1]) if has_missing and len(sizes) == 1 else ():
            if np.isnan(x[0, column]) and np.isnan(x[weight > 0, column]).all():
                name = getattr(self, "feature_names_in_", range(x.shape[1]))[column]
                raise ValueError(f"The column {name!r} of X has no value in any row.")
        return Datasets(x, weight, sizes, validation.choose_dtype(self.dtype, x.dtype), has_missing)

    def _set_fitted_attributes(self, fits: GMMFits, models: list[Self], weights: Sequence[Any]) -> list[Self]:
        """Give each model the attributes of its fit."""
        best = fits.best
        attributes = gmm_parameters.convert_to_attributes(best.params, self.covariance_type)
        per_component = gmm_parameters.get_component_attributes(self.covariance_type)
        statuses, status = _STATUS_LABELS[fits.statuses].tolist(), _STATUS_LABELS[best.status].tolist()
        # A collapsed run has met the tolerance unless it used every step.
        converged = (
            has_converged(best.status) | ((best.status == Status.COLLAPSED) & (best.n_evaluations < self.max_iter))
        ).tolist()
        for index, model in enumerate(models):
            for name, values in attributes.items():
                setattr(model, name, values[index, : model.n_components] if name in per_component else values[index])
            model.__dict__.update(
                converged_=converged[index],
                n_iter_=int(best.n_iterations[index]),
                lower_bound_=-float(best.loss[index]),
                lower_bounds_=(-best.loss_history[index, : best.n_evaluations[index]]).tolist(),
                status_=status[index],
                statuses_=statuses[index],
                is_weighted_=weights[index] is not None,
                _training_weight=weights[index],
            )
        return models

    def _get_params_of_fit(self) -> GMMParams:
        return gmm_parameters.convert_from_attributes(self)

    def _check_samples(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validation.check_numeric_array(self, convert_foreign_frame(X), reset=False)

    def _score(self, X: Any, name: str) -> np.ndarray:
        x = self._check_samples(X)
        return gmm_inference.score_samples(self._get_params_of_fit(), x, self._check_finite(x), name)[0]

    def _n_parameters(self) -> int:
        k, d = self.means_.shape
        covariance_counts = {"full": k * d * (d + 1) // 2, "tied": d * (d + 1) // 2, "diag": k * d, "spherical": k}
        return covariance_counts[self.covariance_type] + k * d + k - 1

    def _compute_criteria(self, params: GMMParams, x: np.ndarray, has_missing: bool, weight: np.ndarray) -> dict:
        scores = gmm_inference.score_samples(params, x, has_missing, "log_density", "max_log_joint", "entropy")
        return compute_criteria(scores, weight, self._n_parameters(), weight.sum(dtype=float))

    def _compute_criterion(self, name: str, X: Any, sample_weight: Any) -> float:
        x = self._check_samples(X)
        weight = validation.check_sample_weight(sample_weight, len(x))
        return self._compute_criteria(self._get_params_of_fit(), x, self._check_finite(x), weight)[name]
