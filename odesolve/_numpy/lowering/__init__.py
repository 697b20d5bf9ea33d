"""Running a recorded graph in JAX."""
