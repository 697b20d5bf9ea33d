"""SciPy's interface."""
