"""`MixtureOfExpertsRegressor`: mixtures of regressions, as in R's flexmix."""

from typing import Any, ClassVar, Self

import jax
import numpy as np
import pandas as pd
from scipy import special
from sklearn.base import RegressorMixin
from sklearn.utils import check_array

from moejax import moe
from moejax.core.random import derive_seeds
from moejax.estimators import columns, validation
from moejax.estimators.encoding import Encoding
from moejax.estimators.expert_base import EncodedData, ExpertEstimator
from moejax.estimators.expert_inference import InferenceMethods
from moejax.estimators.expert_starts import create_initial_params
from moejax.estimators.sklearn_private import StrOptions
from moejax.training import moe_prediction
from moejax.training.model_selection import summarize_likelihood_ratios
from moejax.training.moe_coefficients import convert_family_params
from moejax.training.moe_fitting import MoEFit, Problem
from moejax.training.moe_likelihood_ratio import compute_likelihood_ratios

FAMILIES: dict[str, moe.Family] = {
    "gaussian": moe.Gaussian(),
    "student_t": moe.StudentT(),
    "gamma": moe.Gamma(),
    "poisson": moe.Poisson(),
    "negative_binomial": moe.NegativeBinomial(),
    "binomial": moe.Binomial(),
    "zero_inflated_poisson": moe.ZeroInflated(moe.Poisson()),
    "zero_inflated_binomial": moe.ZeroInflated(moe.Binomial()),
}


class MixtureOfExpertsRegressor(RegressorMixin, InferenceMethods):
    """Regression experts behind a softmax gate: by default linear, by unpenalized maximum likelihood.

    Args:
        n_experts: The number of experts, or a tuple such as `(2, 3)` for a tree of gates.
        family: `"gaussian"` or `"student_t"`; with a log link `"gamma"`, `"poisson"`, `"negative_binomial"` or
            `"zero_inflated_poisson"`; with a logit link, where `y` counts successes, `"binomial"` or
            `"zero_inflated_binomial"`; or a `moe.Family`.
        expert_columns: The experts' inputs, by name or position; by default all. Text columns become indicators.
        gate_columns: The gate's inputs; by default all, or with groups those constant within each. `[]` gives
            constant mixing weights.
        group_column: The speaker or subject. A group's rows share an expert.
        shared_columns: Columns with one linear coefficient for all the experts.
        shared_scale: Whether all the experts share the family's parameters, such as sigma.
        noise: Whether a learned fraction of the rows are outliers, uniform over the range of a continuous `y`.
        formula: The experts' terms, in place of `expert_columns`; see `from_formula`.
        gate_formula: The gate's.
        offset_column: Added to an expert's output under a log link.
        trials_column: The binomial trials; by default 1.
        hidden: The units in each hidden layer of an expert.
        gate_hidden: The same for the gate.
        quadratic: Whether experts also see squares and products of their inputs.
        expert: An NNX or Linen module from `(n_samples, n_features)` to `(n_samples, n_outputs)`,
            in place of the built-in expert.
        gate: Such a module with `n_experts` logits as outputs.
        penalty: Weight decay: `penalty / 2` times the squared weights is subtracted from the total log-likelihood.
        solver: `"em"`, `"lbfgs"`, `"cg"`, an Optax optimizer, or `"auto"`: EM where all is linear.
        batch_size: Rows in a minibatch, for an Optax optimizer; by default all.
        max_iter: The maximum number of evaluations for one initialization.
        tol: For EM the change in mean log-likelihood (1e-9), otherwise the norm of its gradient (1e-4).
        grow_from: Train this many experts first, then copy them up to `n_experts`.
        prune: Whether experts with a mean mixing proportion under 0.001 are dropped.
        n_init: The number of initializations, all run at once; the best is kept.
        random_state: Seeds the initializations.
        dtype: float32 or float64; by default the narrowest that holds every column.

    Attributes:
        coef_: Linear experts' slopes in your units: `(n_experts, n_features)`, or
            `(n_experts, n_outputs, n_features)`. A constant or aliased column has slope 0.
        intercept_: Their intercepts.
        sigma_: Each expert's scale: a Gaussian's standard deviation, or a gamma's coefficient of variation.
        expert_usage_: Each expert's mean mixing proportion.
        log_likelihood_: The total over the training rows.
        status_: Why the best run stopped; `statuses_` has that of every run.
    """

    _parameter_constraints: ClassVar[dict] = ExpertEstimator._parameter_constraints | {
        "family": [StrOptions(set(FAMILIES)), moe.Family],
        "shared_scale": ["boolean"],
        "noise": ["boolean"],
    }

    def __init__(
        self,
        n_experts: Any = 2,
        family: Any = "gaussian",
        expert_columns: Any = None,
        gate_columns: Any = None,
        group_column: Any = None,
        *,
        shared_columns: Any = None,
        shared_scale: bool = False,
        noise: bool = False,
        formula: str | None = None,
        gate_formula: str | None = None,
        offset_column: Any = None,
        trials_column: Any = None,
        hidden: Any = (),
        gate_hidden: Any = (),
        quadratic: bool = False,
        expert: Any = None,
        gate: Any = None,
        penalty: float = 0.0,
        solver: Any = "auto",
        batch_size: int | None = None,
        max_iter: int = 2000,
        tol: float | None = None,
        grow_from: int | None = None,
        prune: bool = False,
        n_init: int = 10,
        random_state: Any = None,
        dtype: Any = None,
    ) -> None:
        self._store_parameters(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @property
    def family_params_(self) -> dict[str, np.ndarray]:
        """Each expert's `sigma`, `dof`, `dispersion`, `zero_probability` or `noise_probability`."""
        return {
            name: self._match_target_shape(np.broadcast_to(values, (self.n_experts_, self.n_outputs_)).copy())
            for name, values in convert_family_params(self.params_["family"], self.scaling_).items()
        }

    def fit(self, X: Any, y: Any, sample_weight: Any = None, start: Any = None) -> Self:
        """Run all `n_init` initializations and keep the best.

        Args:
            X: The inputs.
            y: The targets.
            sample_weight: A row of weight 3 counts as three copies.
            start: The one initialization of linear experts. Either each row's expert, its responsibilities
                `(n_samples, n_experts)`, or a dict with `intercept`, `coef` and any of `family_params_`.
        """
        self._fit_together([(self, X, y, sample_weight, start)], with_standard_errors=True)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the mean of the predictive distribution."""
        return self._match_target_shape(self._compute_mean(self._encode(X)))

    def predict_experts(self, X: Any) -> np.ndarray:
        """Return each expert's own mean: `(n_samples, n_experts)`, or `(n_samples, n_experts, n_outputs)`."""
        return self._match_target_shape(self._compute_expert_means(self._encode(X)))

    def predict_interval(self, X: Any, coverage: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """Return the central interval of each row's predictive distribution, taking the parameters as known."""
        validation.check_coverage(coverage)
        distribution = self._get_distribution(self._encode(X))
        low, high = (
            self._match_target_shape(self._unscale_targets(moe_prediction.compute_quantile(distribution, level)))
            for level in ((1 - coverage) / 2, (1 + coverage) / 2)
        )
        return low, high

    def sample(self, X: Any, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Draw `n_samples` independent targets for each row, with the draw on the first axis."""
        distribution = self._get_distribution(self._encode(X))
        seed = validation.get_local_seed(self.random_state if random_state is None else random_state)
        generator = np.random.default_rng(seed)
        draws = np.array([moe_prediction.draw_targets(distribution, generator) for _ in range(n_samples)])
        return self._match_target_shape(self._unscale_targets(draws))

    def noise_proba(self, X: Any, y: Any) -> np.ndarray:
        """Return the probability that each row's target is an outlier, for a model with `noise=True`."""
        log_density = self.log_density(X, y)
        if not self.noise:
            raise ValueError("noise_proba needs a model fitted with noise=True.")
        probability = special.expit(self.params_["family"][moe.UniformNoise.parameter_name].item())
        return probability / np.ptp(self.target_limits_) * np.exp(-log_density)

    def likelihood_ratio_test(
        self, X: Any, y: Any, n_experts: int | None = None, n_replicates: int = 200, n_init: int = 2
    ) -> pd.Series:
        """Test this number of experts against a larger one, by the parametric bootstrap, as one batch.

        Args:
            X: The inputs to which this model was fitted, without weights.
            y: The targets.
            n_experts: The alternative; by default one more.
            n_replicates: The sets of targets drawn from this model. All are refitted at both sizes, as `y` is.
            n_init: The initializations of each alternative. More give more power; the test is valid with any number.

        Returns:
            The `statistic`, twice the gain in log-likelihood; its `p`; and the statistics of the `replicates`.
        """
        null, data = self._restate_problem(X, y, None), self._encode(X)
        n_experts = validation.check_alternative(self, self.n_experts_, n_experts, n_replicates)
        seed, generator = int(null.seeds[0]), np.random.default_rng(null.seeds[0])
        # Without its groups, the data's mixing proportions do not depend on the observed targets.
        distribution = self._get_distribution(data._replace(groups=None))

        def draw_targets() -> np.ndarray:
            targets = moe_prediction.draw_targets(distribution, generator, null.batch.group_index).astype(float)
            if not self.noise:
                return targets
            is_noise = generator.uniform(size=targets.shape) < self.family_params_["noise_probability"][0]
            return np.where(is_noise, generator.uniform(null.batch.y.min(), null.batch.y.max(), targets.shape), targets)

        seeds = derive_seeds(seed, range(max(n_init, 1)))
        statistics = compute_likelihood_ratios(null, n_experts, seeds, draw_targets, n_replicates)
        return pd.Series(summarize_likelihood_ratios(statistics))

    def _get_base_family(self) -> moe.Family:
        return FAMILIES[self.family] if isinstance(self.family, str) else self.family

    def _get_family(self) -> moe.Family:
        if not self.noise:
            return self._get_base_family()
        target_std = self.scaling_.y.std.item() if hasattr(self, "scaling_") else 1.0
        return moe.UniformNoise(self._get_base_family(), float(np.ptp(self.target_limits_)) / target_std)

    def _get_model_options(self) -> dict[str, Any]:
        return super()._get_model_options() | {"shared_scale": bool(self.shared_scale)}

    def _build_problem(self, X: Any, y: Any, sample_weight: Any, start: Any = None) -> tuple[Problem, EncodedData]:
        if isinstance(self.family, moe.Family) and not self.family.is_regression:
            raise ValueError(f"family must be that of a regression; got {type(self.family).__name__}.")
        if isinstance(self.family, moe.Family) and jax.tree.leaves(self.family) == [self.family]:
            raise ValueError(f"Decorate the class {type(self.family).__name__} with @moejax.pytree_dataclass.")
        problem, data = super()._build_problem(X, y, sample_weight)
        if start is None:
            return problem, data
        is_used = validation.check_sample_weight(sample_weight, len(y)) > 0
        params = create_initial_params(start, problem, self.scaling_, is_used)
        return problem._replace(stages=problem.stages[-1:], seeds=problem.seeds[:1], initial_params=params), data

    def _get_reserved_columns(self) -> list[Any]:
        return [self.group_column, self.offset_column, self.trials_column]

    def _match_target_shape(self, values: np.ndarray) -> np.ndarray:
        return values[..., 0] if self.flat_target_ else values

    def _get_exposure(self, table: pd.DataFrame) -> np.ndarray | None:
        family = self._get_base_family()
        exposure = None if family.exposure_name is None else np.full(len(table), family.default_exposure)
        for name in ("offset", "trials"):
            if (column := getattr(self, f"{name}_column")) is not None:
                if family.exposure_name != name:
                    suitable = [key for key, candidate in FAMILIES.items() if candidate.exposure_name == name]
                    raise ValueError(
                        f"{name}_column needs family={' or '.join(map(repr, suitable))}; got {self.family!r}."
                    )
                exposure = Encoding([columns.find_column(table, column)], [None]).encode(table, float)[:, 0]
        return exposure

    def _encode_targets(self, y: Any, table: pd.DataFrame, training_weight: np.ndarray | None) -> np.ndarray:
        if y is None:
            raise ValueError("This estimator requires y to be passed, but the target y is None.")
        y = check_array(y, dtype=float, ensure_2d=False, ensure_all_finite=False, input_name="y")
        if training_weight is not None:
            self.flat_target_, self.n_outputs_ = y.ndim == 1, y.size // len(y)
        y = y.reshape(len(y), -1)
        if y.shape != (len(table), self.n_outputs_):
            raise ValueError(
                f"y has shape {y.shape}, but X has {len(table)} rows and the model {self.n_outputs_} outputs."
            )
        validation.check_finite(y, what="y")
        family, exposure = self._get_base_family(), self._get_exposure(table)
        if training_weight is not None and self.noise:
            self.target_limits_ = np.quantile(y[training_weight > 0], [0, 1])
            if family.is_discrete or self.n_outputs_ > 1 or np.ptp(self.target_limits_) == 0:
                raise ValueError("noise=True needs a continuous family and one target, which is not constant.")
        is_valid = family.is_valid_target(y, None if exposure is None else exposure[:, None], self.n_outputs_)
        if not is_valid.all():
            row, output = np.argwhere(~is_valid)[0]
            raise ValueError(
                f"y is {y[row, output]:g} at row {row}, but family={self.family!r} needs {family.support}."
            )
        return y

    def _set_fitted_attributes(self, fit: MoEFit, data: EncodedData, with_standard_errors: bool) -> None:
        super()._set_fitted_attributes(fit, data, with_standard_errors)
        if "sigma" in self.family_params_:
            self.sigma_ = self.family_params_["sigma"]

    def _get_distribution(self, data: EncodedData) -> moe_prediction.PredictiveDistribution:
        """Return each row's predictive distribution in standardized units."""
        means, mixing = self._predict("expert_means", data).astype(float), self._compute_mixing(data)
        family, params = self._get_family(), self.params_["family"]
        return moe_prediction.create_distribution(family, means, data.batch.exposure, params, mixing)
