"""On a GPU or TPU, beside Diffrax on the same device."""

from collections.abc import Iterator

import numpy as np

from . import workloads as work
from .backends import native_against_xla
from .batches import batch_of, checked_race, rober, varied
from .compare import against_diffrax
from .driven import paths
from .timing import Row, versus


def small_systems() -> Iterator[Row]:
    for members, target in ((4096, 50), (2**18, 20)):
        both = checked_race(batch_of(work.lorenz(10), varied(np.ones(3), members, 1)))
        yield versus(f"{members:,} Lorenz systems", *both, target)
    member = work.gradient(work.lotka_volterra(saves=20))
    for members, target in ((4096, 10), (2**16, None)):
        both = checked_race(batch_of(member, varied(member.x, members, 0.2)))
        yield versus(f"{members:,} Lotka–Volterra gradients", *both, target)
    yield against_diffrax("One Lorenz system", work.lorenz(10))
    yield rober(4096)
    yield paths("Euler", 2**16)


def large_systems() -> Iterator[Row]:
    yield against_diffrax("Neural ODE gradient, width 64, `vmap` of 64", work.gradient(work.neural_ode(64, 64)))
    wide = work.neural_ode(512, 1024, one_solve=True)
    yield against_diffrax("Neural ODE gradient, width 512, 1,024 in one state", work.gradient(wide))


def backends() -> Iterator[Row]:
    workloads = {}
    for size in (20, 70, 200):
        member = workloads[f"Lorenz-96 with {size} states"] = work.lorenz_96(size)
        workloads[f"4,096 of {size} states"] = batch_of(member, varied(member.x, 4096, 0.2))
    return native_against_xla(workloads, 0.5)


SECTIONS = {"accelerator": small_systems, "accelerator_large": large_systems, "accelerator_backends": backends}
