"""The scikit-learn classes, cross-validation and comparison. They validate and delegate, and hold no numerics."""
