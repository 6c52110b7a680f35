"""Design matrices from formulas, through formulaic.

formulaic evaluates a term as Python. So every term is first checked against a small grammar, in which the only
functions are `FUNCTIONS` and every other name is a column. A model file can then run no code of its choosing.
"""

import ast
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import pandas as pd
lazy import formulaic
lazy import formulaic.errors
lazy from formulaic.parser.types import Factor
lazy from formulaic.utils.code import sanitize_variable_names

from moejax.data.names import describe_unknown_name
from moejax.estimators.columns import check_complete

_ELEMENTWISE = ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos", "tanh", "minimum", "maximum")
FUNCTIONS = (
    *("I", "C", "center", "scale", "poly", "bs", "cr", "cc", "log", "log2", "log10", "exp"),
    *("contr.treatment", "contr.sum", "contr.helmert", "contr.poly"),
    *(f"np.{name}" for name in _ELEMENTWISE),
)
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.Mod, ast.FloorDiv, ast.BitAnd, ast.BitOr)
_COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
#: The largest number that a function may be given, which bounds a degree or a number of knots.
MAX_INTEGER_ARGUMENT = 100


class Design(NamedTuple):
    """A formula's right-hand side, with what it learned from the training data.

    Attributes:
        formula: The terms.
        transform_state: The centers, knots and such of each stateful transform.
        categories: The levels of each categorical factor.
        columns: The names of the design's columns, without the intercept.
        terms: The term to which each of those belongs.
    """

    formula: str
    transform_state: dict[str, Any]
    categories: dict[str, list]
    columns: list[str]
    terms: list[str]


def _find_names(node: ast.expr, is_argument: bool = False) -> list[str]:
    """Return the variables of an expression. Raise `ValueError` at anything outside the grammar."""
    match node:
        case ast.Name(name):
            return [name]
        case ast.Constant(str()) if is_argument:
            return []
        case ast.Constant(int() | float()):
            return []
        case ast.List(items) if is_argument:
            return [name for item in items for name in _find_names(item, True)]
        case ast.UnaryOp(ast.USub() | ast.UAdd() | ast.Invert(), operand):
            return _find_names(operand)
        case ast.BinOp(left, operator, right) if isinstance(operator, _OPERATORS):
            names = _find_names(left) + _find_names(right)
            if names or isinstance(operator, ast.Div):  # Python would evaluate 9**9**9 exactly.
                return names
        case ast.Compare(left, [operator], [right]) if isinstance(operator, _COMPARISONS):
            return _find_names(left) + _find_names(right, True)
        case ast.Call(function, arguments, keywords) if ast.unparse(function) in FUNCTIONS:
            values, is_sized = (
                [*arguments, *(keyword.value for keyword in keywords)],
                ast.unparse(function) in ("poly", "bs", "cr", "cc"),
            )
            sizes = [*arguments[1:], *(keyword.value for keyword in keywords if keyword.arg in ("df", "degree"))]
            is_bounded = all(getattr(size, "value", None) in range(MAX_INTEGER_ARGUMENT + 1) for size in sizes)
            if all(keyword.arg not in (None, "out") and not keyword.arg.startswith("_") for keyword in keywords) and (
                is_bounded or not is_sized
            ):
                return [name for value in values for name in _find_names(value, True)]
    raise ValueError(
        f"A formula cannot hold {ast.unparse(node)!r}. It may use columns, numbers, arithmetic, comparisons and "
        f"{', '.join(FUNCTIONS)}."
    )


@contextmanager
def _report_errors(formula: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="error", category=formulaic.errors.DataMismatchWarning):
            yield
    except (formulaic.errors.FormulaicError, formulaic.errors.DataMismatchWarning, SyntaxError) as error:
        raise ValueError(f"The formula {formula!r} cannot be evaluated: {error}") from error


@lru_cache
def _parse_formula(formula: str) -> Any:
    with _report_errors(formula):
        return formulaic.Formula(formula)


def split_formula(formula: str) -> tuple[str | None, str]:
    """Return the response, if there is one, and the terms."""
    parsed = _parse_formula(formula)
    response, terms = getattr(parsed, "lhs", None), getattr(parsed, "rhs", parsed)
    if not isinstance(terms, formulaic.SimpleFormula):
        raise ValueError(f"The formula {formula!r} has several parts. Name the groups with group_column.")
    if "1" not in terms:
        raise ValueError(f"Experts and gates always have an intercept, which {formula!r} removes.")
    return None if response is None else formula.partition("~")[0] + " - 1", formula.partition("~")[2] or formula


@lru_cache
def find_variables(terms: str) -> tuple[str, ...]:
    """Check `terms` against the grammar, and return the columns that they read."""
    variables, parsed = [], _parse_formula(terms)
    with _report_errors(terms):
        if not isinstance(parsed, formulaic.SimpleFormula):
            raise ValueError(f"{terms!r} must be only the terms of a formula.")
        for factor in (factor for term in parsed for factor in term.factors):
            if factor.eval_method == Factor.EvalMethod.LOOKUP:
                variables.append(factor.expr)
            elif factor.eval_method == Factor.EvalMethod.PYTHON:
                aliases: dict[str, str] = {}
                tree = ast.parse(sanitize_variable_names(factor.expr, {}, aliases), mode="eval")
                variables += [aliases.get(name, name) for name in _find_names(tree.body)]
    return tuple(dict.fromkeys(variables))


def select_variables(data: Any, names: Sequence[str]) -> pd.DataFrame:
    """Return the named columns, which must be complete, with a new index."""
    if not isinstance(data, pd.DataFrame):
        raise ValueError(f"A model with a formula needs a data frame with named columns; got {type(data).__name__}.")
    for name in names:
        if name not in data:
            raise ValueError(describe_unknown_name("column", name, data.columns))
        check_complete(data[name])
    return data[list(names)].reset_index(drop=True)


def _materialize(terms: str, variables: pd.DataFrame, **state: Any) -> Any:
    """Evaluate `terms`. `variables` must hold every name that `find_variables` accepts in them."""
    if unknown := set(find_variables(terms)) - set(variables):
        raise ValueError(describe_unknown_name("column", min(unknown), variables.columns))
    with _report_errors(terms):
        specification = formulaic.ModelSpec(_parse_formula(terms), na_action="ignore", **state)
        return specification.get_model_matrix(variables, context={})


def evaluate_response(response: str, data: pd.DataFrame) -> Any:
    """Return the left-hand side: a Series, or a DataFrame if it has several terms."""
    variables = select_variables(data, find_variables(response))
    if (name := response.removesuffix(" - 1").strip().strip("`")) in variables:
        return variables[name]  # Class labels stay as they are.
    return pd.DataFrame(_materialize(response, variables)).squeeze("columns")


def fit_design(terms: str, variables: pd.DataFrame) -> tuple[Design, pd.DataFrame]:
    """Return the design, and its columns for the training data."""
    if not find_variables(terms):
        return Design(terms, {}, {}, [], []), variables[[]]
    matrix = _materialize(terms, variables)
    specification = matrix.model_spec
    pairs = [
        (specification.column_names[index], str(term))
        for term, indices in specification.term_indices.items()
        for index in indices
        if term != "1"
    ]
    states = {name: state for name, (_, state) in specification.encoder_state.items()}
    categories = {name: list(state["categories"]) for name, state in states.items() if "categories" in state}
    columns, term_names = ([pair[side] for pair in pairs] for side in (0, 1))
    return Design(terms, specification.transform_state, categories, columns, term_names), pd.DataFrame(matrix)[columns]


def apply_design(design: Design, data: pd.DataFrame) -> pd.DataFrame:
    """Return the design's columns for `data`. A category that training lacked is an error."""
    if not design.columns:
        return pd.DataFrame(index=range(len(data)))
    encoder_state = {
        name: (Factor.Kind.CATEGORICAL, {"categories": levels}) for name, levels in design.categories.items()
    }
    matrix = _materialize(
        design.formula, data, transform_state=dict(design.transform_state), encoder_state=encoder_state
    )
    if missing := [name for name in design.columns if name not in matrix]:
        raise ValueError(f"The data do not give the column {missing[0]!r}; is a variable's type that of training?")
    return pd.DataFrame(matrix)[design.columns]
