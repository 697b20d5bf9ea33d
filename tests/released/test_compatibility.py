"""Programs and files from releases. `write.py` made `data/format1` with 5a5c2a2, and all else with e188424."""

import doctest
import inspect
import io
import json
import pickle
import sys
import typing

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from odesolve._stored import HOMES
from tests.common import close, run_in_child, terms_for
from tests.released import objects, solves
from tests.released.write import DATA
from tests.stochastic import equations

FORMATS = ("format1", "format2")


def stored(name):
    return json.loads((DATA / f"{name}.json").read_text())


def cases(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", cases(solves.SOLVES, ["Tsit5", "jump_ts", "impulses", "Rodas5P"]))
def test_a_solve_is_as_accurate_as_it_was_for_as_little_work(name):
    """Other steps may be less lucky, so an error may treble, or reach three times the tolerance."""
    now, then = solves.observe(name), stored("solves")[name]
    for part, reference in then["reference"].items():
        error, old_error = (np.max(np.abs(np.subtract(x[part], reference))) for x in (now, then))
        assert error <= (1e-7 if name in solves.FIXED else 3 * max(old_error, solves.pid().rtol)), part
    for counter, count in then["work"].items():
        assert now["work"][counter] <= 1.2 * count + 2, counter


def test_every_signature_still_holds():
    """A parameter may be added, if it comes last and has a default."""
    now = objects.signatures()
    for name, parameters in stored("signatures").items():
        assert now[name][: len(parameters)] == parameters, name
        assert all("=" in x for x in now[name][len(parameters) :]), name


def test_results_keep_their_numbers():
    assert stored("results").items() <= objects.result_numbers().items()


def same(loaded, fresh):
    assert jax.tree.structure(loaded) == jax.tree.structure(fresh)
    for a, b in zip(jax.tree.leaves(loaded), jax.tree.leaves(fresh), strict=True):
        if eqx.is_array_like(a):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-9)
        else:
            assert a == b


def unpickled(folder, name):
    return pickle.loads((DATA / folder / f"{name}.pickle").read_bytes())


def both_copies(folder, name, like):
    """The leaves are loaded over zeros, so that none can come from `like`, and none may be left in the file."""
    blank = jax.tree.map(lambda x: x * 0 if eqx.is_inexact_array(x) else x, like)
    with (DATA / folder / f"{name}.eqx").open("rb") as file:
        loaded = eqx.tree_deserialise_leaves(file, blank)
        assert not file.read()
    return unpickled(folder, name), loaded


def assert_whole(loaded, fresh):
    """It has every attribute and leaf of a new one. Its steps, and so its values, may differ."""
    assert vars(loaded).keys() == vars(fresh).keys()
    assert jax.tree.structure(loaded) == jax.tree.structure(fresh)
    assert list(map(np.shape, jax.tree.leaves(loaded))) == list(map(np.shape, jax.tree.leaves(fresh)))
    assert loaded.result == fresh.result


def states_of(solution):
    return {x: getattr(solution, x) for x in ("solver_state", "controller_state", "made_jump")}


@pytest.mark.parametrize(("folder", "name"), [*((x, "settings") for x in FORMATS), ("format2", "later_settings")])
def test_stored_solvers_controllers_and_settings(folder, name):
    for loaded in both_copies(folder, name, fresh := getattr(objects, name)()):
        same(loaded, fresh)


def test_stored_classes_and_functions():
    assert unpickled("format2", "public").items() <= objects.public_values().items()


@pytest.mark.parametrize("name", cases(objects.SOLUTIONS, ["Tsit5", "clipped", "event"]))
def test_a_stored_solution_can_be_read_and_resumed(name):
    solver, options = objects.SOLUTIONS[name]
    fresh, tolerance = objects.solution(solver, **options), 0.04 if name == "constant" else 3e-3
    for loaded in (x for folder in FORMATS for x in both_copies(folder, name, fresh)):
        assert_whole(loaded, fresh)
        close(loaded.evaluate(early := min(0.01, loaded.t_reached)), np.exp([-early]), 1e-3)
        if name != "failed":
            close(loaded.ys, fresh.ys, tolerance)
        resumed = objects.solution(solver, **options | states_of(loaded) | {"max_steps": 64})
        assert resumed.result == ode.RESULTS.successful
        close(resumed.ys[0], np.exp([-0.5]), tolerance)


@pytest.mark.parametrize("name", cases(objects.FEATURES, ["timed_switch", "delay", "integral"]))
def test_a_stored_solution_with_each_feature(name):
    make, exact = objects.FEATURES[name]
    for loaded in both_copies("format2", name, fresh := make()):
        assert_whole(loaded, fresh)
        close([loaded.ys[0, 0], loaded.evaluate(0.5)[0]], exact, 1e-3)
        if name == "integral":
            close(loaded.integrals[0], 1 - exact, 1e-3)
        if name == "estimate":
            close(loaded.ys_error[0], loaded.ys[0] - exact, 0.2, 0)
        if name.endswith("switch"):
            assert loaded.stats["num_located_switches"] == 1
    close(make(**states_of(loaded)).ys[0], exact, 1e-3)


def test_stored_results_of_solve_ivp():
    traced = both_copies("format2", "traced_ivp", objects.traced_ivp_result())
    default = unpickled("format2", "default_ivp")
    for result in (*traced, default, *(unpickled(x, "solve_ivp") for x in FORMATS)):
        assert result.success and "successfully" in result.message
        close([result.y[0, -1], result.sol(0.5)[0]], np.exp([-1, -0.5]), 1e-3)
    close(default.t_events[0], [np.log(2)], 1e-3)
    assert default.y_error.shape == default.y.shape


def test_a_stored_solution_that_has_no_count_of_its_switches():
    like = jax.tree.map(lambda x: jnp.zeros_like(x) if eqx.is_array(x) else x, objects.switching(locate_switches=False))
    loaded = eqx.tree_deserialise_leaves(DATA / "format1" / "switching.eqx", like)
    close((loaded.ts[0], loaded.ys[0]), (1, 0.5), 1e-5)
    assert loaded.stats["num_steps"] == loaded.stats["num_accepted_steps"] + loaded.stats["num_rejected_steps"] > 0


def test_pickles_load_before_odesolve_is_imported():
    printed = run_in_child(f"""
        import pathlib, pickle
        folder = pathlib.Path({str(DATA)!r})
        result = pickle.loads((folder / "format1" / "solve_ivp.pickle").read_bytes())
        loaded = [pickle.loads(x.read_bytes()) for x in folder.glob("*/*.pickle")]
        print(result.y[0, -1], result.sol(0.5)[0], len(loaded))
    """)
    close(np.array(printed.split(), float), [np.exp(-1), np.exp(-0.5), len(list(DATA.glob("*/*.pickle")))], 1e-3)


def assert_names_no_file(value):
    """A private class that fails this belongs in `odesolve/_stored.py`."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("odesolve.") or module == "odesolve._stored", (module, name)
            return super().find_class(module, name)

    Unpickler(io.BytesIO(pickle.dumps(value))).load()


def test_a_new_pickle_names_no_file():
    assert {x.__module__ for x in objects.public_values().values()} == {"odesolve"}
    assert_names_no_file([pickle.loads(x.read_bytes()) for x in DATA.glob("*/*.pickle")])
    with pytest.warns(UserWarning, match="deprecated"):
        diagonal = ode.WeaklyDiagonalControlTerm(objects.state, equations.tree())
    assert_names_no_file([objects.settings(), objects.later_settings(), diagonal])


def _terms_and_state(solver):
    if isinstance(solver, ode.AbstractFosterLangevinSRK):
        return equations.equation("langevin", equations.tree())
    if isinstance(solver, ode.AbstractSRK | ode.EulerHeun | ode.ItoMilstein | ode.StratonovichMilstein):
        return equations.equation("additive", equations.tree())
    if isinstance(solver, ode.SemiImplicitEuler | ode.Verlet | ode.Yoshida4 | ode.Yoshida6 | ode.KahanLi8):
        return (objects.DECAY, objects.DECAY), (1.0, 1.0)
    return terms_for(solver, objects.decay), 1.0


@pytest.mark.parametrize("name", cases(objects.SOLVERS.split(), ["ALIGN", "KenCarp3", "Radau5", "Verlet"]))
def test_the_pickle_of_any_solvers_solution_names_no_file(name):
    terms, y0 = _terms_and_state(solver := getattr(ode, name)())
    saveat = ode.SaveAt(dense=True, solver_state=True, controller_state=True)
    assert_names_no_file(eqx.filter_eval_shape(ode.diffeqsolve, terms, solver, 0, 1, 0.5, y0, saveat=saveat))


def test_renaming_hides_no_example_annotation_or_method():
    modules = [x for name, x in sys.modules.items() if name.partition(".")[0] == "odesolve"]
    found = {x.name for module in modules for x in doctest.DocTestFinder().find(module) if x.examples}
    assert found >= {"odesolve.diffeqsolve", "odesolve.AutoSwitch", "odesolve.Solution.trimmed"}
    for name, value in objects.public_values().items():
        assert getattr(sys.modules[HOMES[name]], name) is value
        typing.get_type_hints(value)
    assert "def trimmed" in inspect.getsource(ode.Solution.trimmed)
    assert "def diffeqsolve" in inspect.getsource(ode.diffeqsolve)
