"""Reporting progress."""

import equinox as eqx


class NoProgressMeter(eqx.Module):
    """Report nothing: the default `progress_meter`."""
