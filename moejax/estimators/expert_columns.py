"""From the user's X to the features of the experts and of the gate, by column lists or by formulas."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from moejax.core.batch import Batch
from moejax.estimators import columns, formulas
from moejax.estimators.encoding import Encoding


class ColumnMethods(BaseEstimator):
    """With a formula, the table that the other methods see is the design matrix beside the reserved columns."""

    formula: str | None
    gate_formula: str | None
    expert_columns: Any
    gate_columns: Any
    shared_columns: Any
    group_column: Any
    designs_: list[formulas.Design] | None = None

    def _get_reserved_columns(self) -> list[Any]:
        return [self.group_column]

    def _get_exposure(self, table: pd.DataFrame) -> np.ndarray | None:
        return None

    def _check_table(self, X: Any, *, reset: bool, adapted_groups: Any = ()) -> pd.DataFrame:
        X = columns.convert_foreign_frame(X)
        terms = self._get_terms() if reset else [design.formula for design in self.designs_ or ()]
        if not terms:
            if reset:
                self.designs_ = None
            return columns.check_table(self, X, reset=reset, adapted_groups=adapted_groups)
        if isinstance(X, pd.DataFrame) and len(adapted_groups) == 1 and self.group_column not in X:
            X = X.assign(**{self.group_column: adapted_groups[0]})
        reserved = [name for name in self._get_reserved_columns() if name is not None]
        names = [name for part in terms for name in formulas.find_variables(part)]
        variables = formulas.select_variables(X, list(dict.fromkeys(names + reserved)))
        if reset:
            self.feature_names_in_, self.n_features_in_ = variables.columns.to_numpy(object), variables.shape[1]
            fitted = [formulas.fit_design(part, variables) for part in terms]
            self.designs_, matrices = [design for design, _ in fitted], [matrix for _, matrix in fitted]
        else:
            matrices = [formulas.apply_design(design, variables) for design in self.designs_ or ()]
        table = pd.concat([*matrices, variables[reserved]], axis=1)
        return table.loc[:, ~table.columns.duplicated()]

    def _get_terms(self) -> list[str]:
        """Return the terms of the experts and of the gate; nothing without a formula."""
        if self.formula is None and self.gate_formula is None:
            return []
        if self.formula is None or self.expert_columns is not None or self.gate_columns is not None:
            raise ValueError("gate_formula needs a formula, and they replace expert_columns and gate_columns.")
        return [formulas.split_formula(text)[1] for text in (self.formula, self.gate_formula or "1")]

    def _get_column_names(self) -> list[Any]:
        """Return the names of the columns of `_check_table`, at least as far as the last feature."""
        if self.designs_ is not None:
            return list(dict.fromkeys(name for design in self.designs_ for name in design.columns))
        return list(getattr(self, "feature_names_in_", [f"x{index}" for index in range(self.n_features_in_)]))

    def _find_shared_columns(self, table: pd.DataFrame) -> list[int]:
        names = [] if self.shared_columns is None else self.shared_columns
        if np.isscalar(names):
            names = [names]
        if self.designs_ is not None:
            design = self.designs_[0]
            terms = pd.Series(design.columns, ["".join(term.split()) for term in design.terms], object)
            names = [
                column
                for name in names
                for column in terms[terms.index == "".join(str(name).split())].tolist() or [name]
            ]
        return columns.find_feature_columns(table, names, self._get_reserved_columns())

    def _find_gate_columns(self, table: pd.DataFrame, groups: np.ndarray | None) -> list[int]:
        names = self.gate_columns if self.designs_ is None else self.designs_[1].columns
        positions = columns.find_feature_columns(table, names, self._get_reserved_columns())
        if groups is None:
            return positions
        varying = [position for position in positions if table.iloc[:, position].groupby(groups).nunique().max() > 1]
        if varying and names is not None:
            name = table.columns[varying[0]]
            raise ValueError(f"Gate column {name!r} varies within a group, whose rows share an expert.")
        return [position for position in positions if position not in varying]

    def _fit_encodings(self, table: pd.DataFrame, groups: np.ndarray | None) -> np.ndarray:
        """Set `encoding_` and `gate_encoding_`. Return whether the experts share each feature's coefficient."""
        names, shared = (
            self.expert_columns if self.designs_ is None else self.designs_[0].columns,
            self._find_shared_columns(table),
        )
        positions = columns.find_feature_columns(table, names, self._get_reserved_columns())
        positions += [position for position in dict.fromkeys(shared) if position not in positions]
        self.encoding_ = Encoding.fit(table, positions)
        self.gate_encoding_ = Encoding.fit(table, self._find_gate_columns(table, groups))
        return np.repeat(np.isin(positions, shared), self.encoding_.get_widths() or 0)

    def _encode_features(self, table: pd.DataFrame, dtype: Any) -> Batch:
        x = self.encoding_.encode(table, dtype)
        gate_x = x if self.gate_encoding_ == self.encoding_ else self.gate_encoding_.encode(table, dtype)
        return Batch(x, gate_x=gate_x, exposure=self._get_exposure(table))
