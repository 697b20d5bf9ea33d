"""Solvers that take a drift and a diffusion apart."""
