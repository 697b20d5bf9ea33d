"""Pytree and dtype helpers, results and errors."""
