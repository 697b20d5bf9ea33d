"""Scripts that are run again: the cache folder, the late import of JAX, and forked workers."""

import os
import pickle
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.integrate

import odesolve as ode
from odesolve._core import cache
from odesolve._core.results import code_of
from odesolve._native.target import host
from odesolve._scipy import provenance, result, steppers
from odesolve._scipy.with_jax import stepper
from tests.common import close, run_in_child

slow = pytest.mark.slow
pytestmark = pytest.mark.skipif(not host().vector_bytes, reason="There is no native back end.")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ODESOLVE_CACHE", str(tmp_path))
    monkeypatch.delenv("ODESOLVE_BACKEND", raising=False)
    return cache.folder()


@pytest.fixture
def afresh(folder, monkeypatch):
    """A solve as in a new process: its last value, and whether it was compiled."""
    traces, traced = [], stepper._traced
    monkeypatch.setattr(stepper, "_traced", lambda plan: traces.append(plan) or traced(plan))

    def solve(fn, method="RK23", **options):
        steppers._steppers.clear()
        traces.clear()
        return ode.solve_ivp(fn, (0, 1), [1.0], method, rtol=1e-9, atol=1e-12, **options).y[0, -1], bool(traces)

    return solve


SCRIPT = """
    import pickle, sys
    import numpy as np
    from odesolve import odeint, solve_ivp

    def swing(t, y, w):
        return [y[1], -w * w * y[0] if t < 5 else 0]

    def zero(t, y, w):
        return y[0]

    a = solve_ivp(swing, (0, 2), (1, 0), events=zero, dense_output=True, args=({w},), rtol=1e-9, atol=1e-9)
    b = odeint(lambda y, t: -1e5 * (y - np.cos({w} * t)), 1, [0, 3])
    solve_ivp(lambda t, y: -y, (0, 1), [1, 2], "RK23", jac_sparsity=np.eye(2), nonnegative=True)
    a = pickle.loads(pickle.dumps(a))
    print("jax" in sys.modules, *np.r_[a.sol(1.0)[0], a.t_events[0][0], b[1]].tolist())
"""


@slow
def test_a_script_that_is_run_again_needs_no_jax_and_gives_the_same_bits(folder):
    cold, warm, changed = (run_in_child(SCRIPT.format(w=w)).split() for w in (2.0, 2.0, 3.0))
    assert [x[0] for x in (cold, warm, changed)] == ["True", "False", "False"] and cold[1:] == warm[1:]
    close(np.array(changed[1:], float), [np.cos(3), np.pi / 6, np.cos(9)], 1e-4)
    later = """
    import jax
    print(len(jax.tree.leaves(a)) > 5)
    print(jax.jit(lambda w: odeint(lambda y, t: -w * y, 1, [0, 1], rtol=1e-5)[1, 0])(1.0))
    import equinox, odesolve
    print(issubclass(odesolve._core.errors.InputError, equinox.EquinoxRuntimeError), odesolve.Tsit5.__module__)
    """
    *_, is_tree, value, is_both, module = run_in_child(SCRIPT.format(w=2.0) + later).split()
    assert (is_tree, is_both, module) == ("True", "True", "odesolve")
    close(float(value), np.exp(-1), 1e-4)


@slow
def test_threads_that_import_jax_together_compute_in_doubles():
    printed = run_in_child("""
        from concurrent.futures import ThreadPoolExecutor
        import odesolve

        def final(method):
            return odesolve.solve_ivp(lambda t, y: -y, (0, 1), [1], method, [1], rtol=1e-12, atol=1e-14).y[0, 0]

        print(*ThreadPoolExecutor(3).map(final, ["Tsit5", "DOP853", "RK45"]))
        import jax
        print(float(jax.config.jax_enable_x64))
    """)
    close(np.array(printed.split(), float), [np.exp(-1)] * 3 + [0], 1e-11, 0)


def test_new_numbers_are_not_compiled_and_nothing_else_is_stale(afresh, monkeypatch):
    def solves(fn, expected, is_compiled, **options):
        value, was_compiled = afresh(fn, **options)
        close(value, expected, 1e-6)
        assert was_compiled == is_compiled

    def tabled(rates, order):
        return lambda t, y: -np.array(rates)[np.array(order)][int(t > 2)] * y

    solves(tabled([1.0, 2], [0, 1]), np.exp(-1), True)
    solves(tabled([3.0, 2], [0, 1]), np.exp(-3), False)
    solves(lambda t, y: -(y**2), 1 / 2, True)
    solves(lambda t, y: -(y**3), 3**-0.5, True)
    solves(lambda t, y: -(y**2), 1 / 2, False)
    monkeypatch.setattr(provenance, "_AT_IMPORT", b"another installation")
    solves(lambda t, y: -(y**2), 1 / 2, True)
    solves(lambda t, y: -(y**2), 1 / 2, True)  # What is installed now is not what was imported.


def test_each_library_and_the_source_are_in_the_key(monkeypatch):
    version, found = provenance.importlib.metadata.version, {provenance._installation()}
    for changed in provenance._LIBRARIES:
        monkeypatch.setattr("importlib.metadata.version", lambda x, changed=changed: version(x) + "1" * (x == changed))
        found.add(provenance._installation())
    monkeypatch.setattr(provenance.Path, "read_bytes", lambda _: b"edited")
    assert len({*found, provenance._installation()}) == len(provenance._LIBRARIES) + 2


class Mine(ode.Bosh3):
    pass


@slow
def test_a_solver_is_stored_unless_it_is_the_users(afresh):
    compiles = [afresh(lambda t, y: -y, x)[1] for x in (ode.Heun(), ode.Heun(), ode.Ralston(), Mine(), Mine())]
    assert compiles == [True, False, True, True, True]


def test_a_damaged_kernel_is_compiled_again(afresh, folder):
    expected, _ = afresh(lambda t, y: -y)
    (path,) = folder.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert [afresh(lambda t, y: -y) for _ in range(2)] == [(expected, True), (expected, False)]


def test_only_a_private_whole_entry_under_its_own_key_is_read(folder):
    cache.write("a", b"first")
    cache.write("b", b"second")
    assert cache.read("a") == b"first" and cache.read("c") is None
    assert [stat.S_IMODE(x.stat().st_mode) for x in (folder, folder / "kernel-a")] == [0o700, 0o600]
    folder.chmod(0o777)
    assert cache.read("a") is None
    folder.chmod(0o700)
    (folder / "kernel-c").write_bytes((folder / "kernel-a").read_bytes())
    (folder / "kernel-a").chmod(0o666)
    (folder / "kernel-b").write_bytes(b"")
    (folder / "kernel-d").mkdir()
    os.mkfifo(folder / "kernel-e")
    assert not any(map(cache.read, "abcde"))


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 4500)
    for age, key in enumerate("abcd"):
        cache.write(key, bytes(1000))
        os.utime(folder / f"kernel-{key}", (age, age))
    (folder / "notes").write_bytes(bytes(9000))
    cache.read("a")
    cache.write("e", bytes(1000))
    assert {x.name for x in folder.iterdir()} == {"notes", *(f"kernel-{x}" for x in "acde")}


def test_writers_in_parallel_leave_whole_entries(folder):
    def turn(i):
        cache.write("a", bytes([i]) * 100_000)
        return cache.read("a")

    with ThreadPoolExecutor(8) as pool:
        assert all(x == x[:1] * 100_000 for x in pool.map(turn, range(100)))
    assert len(list(folder.iterdir())) == 1


def test_a_folder_that_is_full_or_cannot_be_made_costs_only_time(folder, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    cache.write("a", b"data")
    assert not list(folder.iterdir())
    (folder / "file").touch()
    monkeypatch.setenv("ODESOLVE_CACHE", str(folder / "file"))
    cache.write("a", b"data")
    assert cache.read("a") is None


@pytest.mark.parametrize("value", ["off", " OFF ", "0", "false"])
def test_turning_it_off(value, monkeypatch):
    monkeypatch.setenv("ODESOLVE_CACHE", value)
    assert cache.folder() is None


def test_the_codes_that_are_known_without_jax():
    for name in ("successful", "max_steps_reached", "event_occurred", "invalid_sparsity"):
        assert getattr(result, name.upper()) == code_of(getattr(ode.RESULTS, name))


@pytest.mark.filterwarnings("ignore:odesolve cannot trace")
def test_python_keeps_its_subnormal_numbers_in_and_after_a_solve():
    tiny, seen = np.float64(1e-300), set()
    ode.solve_ivp(lambda t, y: seen.add(tiny / 1e10) or -y, (0, 1), [1.0], "RK23")
    assert seen == {tiny / 1e10} and (tiny / 1e10).tobytes() != bytes(8)


@pytest.mark.parametrize(
    "method", ["RK23", *(pytest.param(x, marks=slow) for x in ("DOP853", "BDF", "LSODA", "Kvaerno5"))]
)
def test_sol_at_one_time_is_sol_at_several(method):
    def field(t, y):
        return [y[1], -y[0], -1e3 * t * t * (y[2] - y[0])]

    options = {"dense_output": True, "rtol": 1e-9, "atol": 1e-9}
    ours = ode.solve_ivp(field, (0, 3), [1, 0, 1], method, **options)
    theirs = scipy.integrate.solve_ivp(field, (0, 3), [1, 0, 1], "Radau", **options)
    ts, sol = [0, 1, 2.5, np.float32(0.5), np.array(1.5), 3 + 1e-6, ours.t[5]], pickle.loads(pickle.dumps(ours.sol))
    close(np.transpose([sol(t) for t in ts]), sol(ts), 1e-13, 1e-15)
    close(sol(ts), theirs.sol(np.array(ts)), 1e-5, 1e-6)
    close(sol(ours.t), ours.y, 1e-9, 1e-12)
    assert np.isnan(sol(np.nan)).all() and sol([]).shape == (3, 0)


@slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no `fork`.")
def test_a_forked_pool_solves_or_names_spawn():
    printed = run_in_child("""
        import multiprocessing, warnings
        import jax, numpy as np
        import odesolve as ode

        warnings.simplefilter("ignore")
        term, calls = ode.ODETerm(lambda t, y, k: -k * y), []

        def driven(k):
            return ode.solve_ivp(lambda t, y: -k * (y - 2), (0, 1), [1], rtol=1e-8).y[0, -1]

        def counted(k):
            return ode.solve_ivp(lambda t, y: calls.append(t) or -k * y, (0, 1), [1], "RK45", rtol=1e-8).y[0, -1]

        def of_size(size):
            return float(ode.diffeqsolve(term, ode.Tsit5(), 0, 1, 0.1, np.ones(size), np.float32(1)).ys[0, 0])

        def spectral(k):
            return ode.solve_ivp(lambda t, y: -k * np.fft.ifft(np.fft.fft(y)).real, (0, 1), np.ones(4), "RK23").y[0, -1]

        def dense(k):
            return ode.solve_ivp(lambda t, y: -k * y.mean() + 0 * y, (0, 1), np.ones(50), "Radau", rtol=1e-8).y[0, -1]

        def mapped(k):
            return jax.vmap(lambda k: ode.odeint(lambda y, t: -k * y**2, 1, [0, 1]))(np.array([k]))

        driven(1.0), of_size(2), of_size(2), of_size(600_000), spectral(1.0)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(*pool.map(driven, [2.0, 1e7]), *pool.map(counted, [2.0]), *pool.map(of_size, [2]))
            print(*pool.map(dense, [3.0]))
            for fn, x in (of_size, 3), (of_size, 600_000), (spectral, 1.0), (mapped, 1.0):
                try:
                    pool.map(fn, [x])
                except RuntimeError as error:
                    print(int('"spawn"' in str(error)))
    """)
    close(np.array(printed.split(), float), [2 - np.exp(-2), 2, np.exp(-2), np.exp(-1), np.exp(-3), 1, 1, 1, 1], 1e-5)
