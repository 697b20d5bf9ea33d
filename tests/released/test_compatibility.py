"""Programs and files from the released commit, 5a5c2a2. `write.py` made the files in `data/` with it."""

import json
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from tests.common import close, run_in_child
from tests.released import objects, solves
from tests.released.write import DATA


def stored(name):
    return json.loads((DATA / f"{name}.json").read_text())


def cases(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", cases(solves.SOLVES, ["Tsit5", "jump_ts", "impulses", "Rodas5P"]))
def test_the_steps_values_and_gradients_of_a_solve(name):
    """Step sizes come from a power in single precision, which machines round differently."""
    now, then = solves.observe(name, locate_switches=False), stored("solves")[name]
    assert now["stats"] == then["stats"]
    np.testing.assert_allclose(now["ts"], then["ts"], rtol=1e-4)
    close(now["ys"], then["ys"], 1e-7, 1e-9)
    close(now["gradient"], then["gradient"], 1e-6)


def test_switches_that_the_controller_is_told_of_keep_their_steps():
    now, then = solves.observe("jump_ts"), stored("solves")["jump_ts"]
    np.testing.assert_allclose(now["ts"], then["ts"], rtol=1e-4)
    close(now["gradient"], then["gradient"], 1e-6)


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


def both_copies(name, like):
    """The leaves are loaded over zeros, so that none can come from `like`."""
    blank = jax.tree.map(lambda x: x * 0 if eqx.is_inexact_array(x) else x, like)
    return pickle.loads((DATA / f"{name}.pickle").read_bytes()), eqx.tree_deserialise_leaves(
        DATA / f"{name}.eqx", blank
    )


def test_stored_solvers_controllers_and_settings():
    for loaded in both_copies("settings", objects.settings()):
        same(loaded, objects.settings())


@pytest.mark.parametrize("name", cases(objects.SOLUTIONS, ["Tsit5", "clipped", "event"]))
def test_a_stored_solution_can_be_read_and_resumed(name):
    solver, options = objects.SOLUTIONS[name]
    fresh = objects.solution(solver, **options)
    for loaded in both_copies(name, fresh):
        same((loaded.ts, loaded.ys, loaded.stats, loaded.event_ts), (fresh.ts, fresh.ys, fresh.stats, fresh.event_ts))
        assert loaded.result == fresh.result
        assert vars(loaded).keys() >= {"integrals", "ys_error"}
        close(loaded.evaluate(early := min(0.01, loaded.t_reached)), np.exp([-early]), 1e-3)
    states = {x: getattr(loaded, x) for x in ("solver_state", "controller_state", "made_jump")}
    resumed = objects.solution(solver, **options | states | {"max_steps": 64})
    assert resumed.result == ode.RESULTS.successful
    close(resumed.ys[0], np.exp([-0.5]), 0.04 if name == "constant" else 3e-3)


def test_a_stored_solution_that_has_no_count_of_its_switches():
    like = jax.tree.map(lambda x: jnp.zeros_like(x) if eqx.is_array(x) else x, objects.switching(locate_switches=False))
    loaded = eqx.tree_deserialise_leaves(DATA / "switching.eqx", like)
    close((loaded.ts[0], loaded.ys[0]), (1, 0.5), 1e-5)
    assert loaded.stats["num_steps"] == loaded.stats["num_accepted_steps"] + loaded.stats["num_rejected_steps"] > 0


def test_pickles_load_before_odesolve_is_imported():
    printed = run_in_child(f"""
        import pathlib, pickle
        folder = pathlib.Path({str(DATA)!r})
        result = pickle.loads((folder / "solve_ivp.pickle").read_bytes())
        print(result.y[0, -1], result.sol(0.5)[0], len([pickle.loads(x.read_bytes()) for x in folder.glob("*.pickle")]))
    """)
    close(np.array(printed.split(), float), [np.exp(-1), np.exp(-0.5), len(objects.SOLUTIONS) + 2], 1e-3)
