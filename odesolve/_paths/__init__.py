"""Paths and interpolation."""
