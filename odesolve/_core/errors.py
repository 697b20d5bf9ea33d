"""The error for bad input."""

import equinox as eqx


class InputError(ValueError, eqx.EquinoxRuntimeError):
    """A bad argument. Diffrax reports some as `ValueError` and some as `EquinoxRuntimeError`; this is both."""
