"""Solving until the solution is steady, or periodic."""
