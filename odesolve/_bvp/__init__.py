"""Two-point boundary value problems, by collocation on an adaptive mesh."""
