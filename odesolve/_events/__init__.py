"""Conditions, their roots and effects, and impulses."""
