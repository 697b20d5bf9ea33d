"""Models of what libraries other than NumPy's core do with unknown values, in terms of NumPy's operations."""
