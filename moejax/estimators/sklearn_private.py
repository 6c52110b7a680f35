"""Every import from scikit-learn's private modules, so that an upgrade needs changes in one place."""

from numbers import Integral, Real

from sklearn.utils import _safe_indexing as take_rows
from sklearn.utils._param_validation import HasMethods, Interval, StrOptions
from sklearn.utils.validation import _check_feature_names_in as check_feature_names_in

POSITIVE_INTEGER = Interval(Integral, 1, None, closed="left")
NON_NEGATIVE_INTEGER = Interval(Integral, 0, None, closed="left")
NON_NEGATIVE_REAL = Interval(Real, 0, None, closed="left")

__all__ = [
    "NON_NEGATIVE_INTEGER",
    "NON_NEGATIVE_REAL",
    "POSITIVE_INTEGER",
    "HasMethods",
    "StrOptions",
    "check_feature_names_in",
    "take_rows",
]
