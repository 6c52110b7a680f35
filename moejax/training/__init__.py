"""Multi-stage fits built from the pure packages. Arrays in and out are NumPy."""
