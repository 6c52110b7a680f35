"""The stated limits on the size of a problem. Each is checked before any long work."""

#: For each quantity, as an error message names it, the most that is accepted.
LIMITS = {
    "classes": 20_000,
    "feature columns": 20_000,
    "categories in a column": 1_000,
    "categories in a column of a regression with several experts": 500,
    "columns of a linear regression": 10_000,
    "columns of a Gaussian with a full covariance": 4_096,
    "components": 32_768,
    "experts": 1_024,
    "starts": 100_000,
    "runs": 1_000_000,
}


def check_limit(quantity: str, count: int, subject: str = "") -> None:
    """Raise `ValueError` if `count` exceeds the limit on `quantity`. `subject` says where it occurs."""
    if count > LIMITS[quantity]:
        raise ValueError(f"The limit is {LIMITS[quantity]:,} {quantity}, but {subject or 'there are'} {count:,}.")
