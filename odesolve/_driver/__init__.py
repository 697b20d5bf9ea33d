"""The step, its carry and output, and the `Integrator`."""
