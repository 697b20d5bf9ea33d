"""Pickles of formats 1 and 2 name each class by the module that defined it. These modules have since moved."""

import importlib
import sys

_MOVED = {
    "_api.ivp": "_scipy",
    "_api.ivp.result": "_scipy.result",
    "_driver.events": "_events.event",
    "_solvers.stiff.stepper": "_solvers.stiff.base",
}

for _old, _new in _MOVED.items():
    sys.modules[f"{__package__}.{_old}"] = importlib.import_module(f"{__package__}.{_new}")
