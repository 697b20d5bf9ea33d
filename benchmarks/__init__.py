"""Benchmarks against Diffrax. Run `python -m benchmarks`."""
