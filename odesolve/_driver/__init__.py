"""Stepping and saving, composed into one loop body."""
