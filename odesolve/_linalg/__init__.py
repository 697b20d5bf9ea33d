"""Jacobians, linear solves that factorise once, and Newton's iteration. It knows nothing of time steps."""
