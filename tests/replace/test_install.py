"""`replace_diffrax`. It runs in child processes, since other tests import Diffrax itself."""

import importlib
import sys

import diffrax
import pytest

import odesolve as ode
from odesolve._replace.names import PRIVATE, PUBLIC
from tests.common import close, run_in_child


def test_it_refuses_once_diffrax_is_imported():
    with pytest.raises(RuntimeError, match=r"Diffrax is already imported.*Call `odesolve.replace_diffrax\(\)` first"):
        ode.replace_diffrax()
    assert sys.modules["diffrax"] is diffrax


def test_each_name_is_where_diffrax_has_it():
    listed = [(path, name) for path, names in PUBLIC.items() for name in names.split()]
    assert {name for _, name in listed} >= set(ode.__all__) & set(vars(diffrax))
    for path, name in [*listed, *((path, name) for path, names in PRIVATE.items() for name in names)]:
        assert hasattr(importlib.import_module(f"diffrax.{path}"), name), (path, name)


@pytest.mark.parametrize("is_installed", [True, False])
def test_every_way_to_import_it(is_installed):
    printed = run_in_child(f"""
        import importlib.machinery, importlib.util, sys
        import pytest

        class WithoutDiffrax(importlib.machinery.PathFinder):
            @classmethod
            def find_spec(cls, name, *rest):
                return None if name == "diffrax" else super().find_spec(name, *rest)

        if not {is_installed}:
            sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = WithoutDiffrax
        assert (importlib.util.find_spec("diffrax") is not None) == {is_installed}

        import odesolve
        before = set(dir(odesolve))
        odesolve.replace_diffrax()
        import diffrax as dfx
        odesolve.replace_diffrax()
        with pytest.raises(RuntimeError, match="already called with `locate_switches=True`"):
            odesolve.replace_diffrax(locate_switches=False)
        assert dfx.diffeqsolve is odesolve.diffeqsolve
        assert sys.modules["diffrax"] is dfx and set(dir(odesolve)) == before
        assert importlib.util.find_spec("diffrax").name == "diffrax"
        assert dfx.__version__ == {diffrax.__version__!r}

        from diffrax import *
        import diffrax._solver.runge_kutta
        from diffrax._custom_types import RealScalarLike
        from diffrax._heuristics import is_sde
        from diffrax._misc import linear_rescale
        from diffrax._solver import Tsit5 as Private
        from diffrax._term import WrapTerm
        assert Private is Tsit5 is odesolve.Tsit5 and diffrax._solver.runge_kutta.AbstractERK is odesolve.AbstractERK
        with pytest.raises(ModuleNotFoundError):
            import diffrax._typing

        class Unwrapping(Heun):
            def step(self, terms, t0: RealScalarLike | None, *rest):
                assert isinstance(terms, WrapTerm) and isinstance(terms.term, ODETerm)
                return super().step(terms, t0, *rest)

        import jax
        term = ODETerm(lambda t, y, args: t)
        noise = ControlTerm(term.vector_field, UnsafeBrownianPath((), jax.random.key(0)))
        assert is_sde(MultiTerm(term, noise)) and not is_sde(term)
        print(diffeqsolve(term, Unwrapping(), 0, 3, 0.5, 0.0).ys[0], WrapTerm(term, -1).vf(2.0, 0.0, None))
        print(linear_rescale(1.0, 2.0, 5.0))
    """)
    close(list(map(float, printed.split())), [4.5, -2, 0.25])


@pytest.mark.parametrize("value", [None, 0, "False"])
def test_locate_switches_must_be_a_flag(value):
    with pytest.raises(ValueError, match="`locate_switches` must be True or False"):
        ode.replace_diffrax(locate_switches=value)


def test_a_default_for_locate_switches():
    """The pulse has an area of 1, and falls between the steps unless it is located."""
    printed = run_in_child("""
        import inspect, jax.numpy as jnp, odesolve, pytest
        odesolve.replace_diffrax(locate_switches=False)
        odesolve.replace_diffrax(locate_switches=False)
        with pytest.raises(RuntimeError, match="already called with `locate_switches=False`"):
            odesolve.replace_diffrax()

        import diffrax
        from diffrax._integrate import diffeqsolve
        assert diffeqsolve is diffrax.diffeqsolve
        assert inspect.signature(diffeqsolve).parameters["locate_switches"].default is False

        term = diffrax.ODETerm(lambda t, y, args: jnp.where((t > 5) & (t < 5.125), 8.0, 0.0))

        def area(solve, **options):
            controller = diffrax.PIDController(1e-4, 1e-4)
            return solve(term, diffrax.Tsit5(), 0, 100, 100, 0.0, stepsize_controller=controller, **options).ys[0]

        print(area(diffeqsolve), area(diffeqsolve, locate_switches=True), area(odesolve.diffeqsolve))
    """)
    close(list(map(float, printed.split())), [0, 1, 1], 1e-4)
