"""The choice of back end, and what must keep working under the native one."""

import concurrent.futures
import gc
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odesolve as ode
from odesolve._linalg.dense import Inverse
from odesolve._native import call, runtime
from tests.common import FAMILIES, close, decay, mesh_of_two, paired, run_in_child, solve
from tests.native.harness import alone, batched, needs_native

pytestmark = needs_native


def final(rate, field=decay, y0=1.0, **options):
    return solve(field, 0, 1, y0, rate, **options).ys[0]


def kernels(fn, *arguments):
    return jax.jit(lambda *x: fn(*x)).lower(*arguments).as_text().count(f"@{runtime.TARGET}")


def with_fft(t, y, rate):
    return -rate * jnp.fft.ifft(jnp.fft.fft(y)).real


def test_a_solve_is_one_kernel_and_its_gradient_two():
    for fn, count in ((final, 1), (jax.jacfwd(final), 1), (jax.grad(final), 2)):
        text = jax.jit(fn).lower(2.0).as_text()
        assert text.count(f"@{runtime.TARGET}") == count and "while" not in text and "stablehlo.sqrt" not in text


def test_the_choice(monkeypatch):
    jitted = jax.jit(final)
    assert kernels(jitted, 2.0) == 1
    with ode.backend(" XLA"):
        assert kernels(jitted, 2.0) == 0
    monkeypatch.setenv("ODESOLVE_CPU_KERNEL", "0")
    assert kernels(lambda k: final(k, lambda t, y, k: -k * y), 2.0) == 1
    monkeypatch.setenv("ODESOLVE_BACKEND", "xla")
    assert kernels(lambda k: final(k, lambda t, y, k: -k * y), 2.0) == 0
    with ode.backend("auto"):
        assert kernels(final, 2.0) == 1
    with pytest.raises(ValueError, match="but it is 'llvm'"):
        ode.backend("llvm")
    monkeypatch.setenv("ODESOLVE_BACKEND", "fast")
    with pytest.raises(ValueError, match="ODESOLVE_BACKEND"):
        final(2.0, lambda t, y, k: -y)


def test_a_large_problem_is_left_to_xla_unless_asked():
    y0 = np.ones(600_000)
    assert kernels(lambda k: final(k, y0=y0), 2.0) == 0
    with ode.backend("native"):
        assert kernels(lambda k: final(k, y0=y0), 2.0) == 1
        close(final(2.0, y0=y0), np.exp(-2))


@pytest.mark.slow
def test_the_loops_of_a_long_kernel_become_few_functions(monkeypatch):
    """Each of the 40 layers stores its array, and the field is in the step several times."""
    texts, compiled = [], call.compiled
    monkeypatch.setattr(call, "compiled", lambda text: texts.append(text) or compiled(text))

    def field(t, y, k):
        x = y
        for _ in range(40):
            x = (jnp.roll(x, 1) + jnp.roll(x, -1)) * (k / 4)
        return -x

    value, slope = jax.value_and_grad(lambda k: final(k, field, np.ones(1000)).mean())(2.0)
    close([value, slope], np.exp(-1) * np.array([1, -20]), 1e-5)
    for text in texts:
        assert text.count("call fastcc void @loop") > 3 * text.count("define internal fastcc void @loop") > 0


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: jax.vmap(jax.grad(lambda k: -f(k)[0]))])
def test_what_the_compiler_lacks_falls_back_or_is_named(transform):
    fn, rates = transform(lambda k: final(k, with_fft, np.ones(4))), np.linspace(1, 2, 4)
    close(fn(rates), np.exp(-rates))
    with ode.backend("native"), pytest.raises(ValueError, match=r"`fft`, at .*test_backend.py:\d+.*with_fft"):
        fn(rates)


def test_a_gradient_that_many_members_share_takes_no_memory_for_each():
    def loss(table, rates):
        return jax.vmap(lambda rate: final(rate, lambda t, y, k: -k * table[7] * y))(rates).sum()

    compiled = jax.jit(jax.grad(loss)).lower(np.ones(10**5), np.ones(1000)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**27


def test_a_print_falls_back(capsys):
    def field(t, y, rate):
        jax.debug.print("evaluated")
        return -rate * y

    close(final(2.0, field), np.exp(-2))
    assert "evaluated" in capsys.readouterr().out
    with ode.backend("native"), pytest.raises(ValueError, match=r"as a print.*test_backend.py:\d+"):
        final(2.0, field)


@paired(solver=[*FAMILIES, ode.Tsit5(), ode.Rodas5P()], dtype=[np.float64] * len(FAMILIES) + [np.complex64] * 2)
def test_both_back_ends_take_the_same_steps(solver, dtype):
    def run(k):
        def field(t, y, k):
            return jnp.stack([y[1], k * (1 - y[0] ** 2) * y[1] - jnp.sin(y[0]) + jnp.interp(t, ts, ts)]).astype(dtype)

        options = {"solver": solver, "saveat": ode.SaveAt(ts=ts), "controller": ode.PIDController(1e-4, 1e-4)}
        solution = solve(field, 0, 2, np.ones(2, dtype), k, **options)
        return solution.ys.real.sum(), (solution.ys, solution.stats["num_steps"])

    ts, found = np.linspace(0, 2, 9), []
    for name in ("native", "xla"):
        with ode.backend(name):
            found.append(jax.grad(run, has_aux=True)(1.5))
    # In single precision, one ulp of `k` changes either back end's count by up to 2 in 90.
    values, steps = (1e-8, 0) if dtype == np.float64 else (1e-3, 0.05)
    jax.tree.map(close, *found, (values, (values, steps)))


def test_under_scan_checkpoint_and_shard_map():
    def twice(rate):
        return jax.lax.scan(jax.checkpoint(lambda y, _: (final(rate, y0=y), None)), 1.0, length=2)[0]

    rates, split = np.linspace(1, 2, 12), jax.P("members")
    with ode.backend("native"):
        close(jax.grad(twice)(1.5), -2 * np.exp(-3))
        mapped = jax.shard_map(jax.vmap(jax.grad(final)), mesh=mesh_of_two(), in_specs=split, out_specs=split)
        close(jax.jit(mapped)(rates), -np.exp(-rates))
        close(
            jax.vmap(jax.grad(final))(jax.device_put(rates, jax.NamedSharding(mesh_of_two(), split))), -np.exp(-rates)
        )


def test_a_failure_is_raised_before_the_call_returns():
    @jax.jit
    def costly(x):
        return final(x[0, 0], max_steps=2) + (x @ x).sum()

    with pytest.raises(jax.errors.JaxRuntimeError, match="maximum number"):
        costly(np.ones((99, 99)))


def test_python_threads():
    batch, rates = jax.jit(jax.vmap(final)), np.linspace(0.1, 3, 8 * 50).reshape(8, 50)

    def work(rates):
        return [batch(rates) for _ in range(20)][-1], final(rates[0], lambda t, y, k: -k * y)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        batches, singles = zip(*pool.map(work, rates), strict=True)
    close(batches, np.exp(-rates))
    close(singles, np.exp(-rates[:, 0]))


def test_results_do_not_depend_on_threads_or_neighbours(monkeypatch):
    def both(rates):
        return np.array(jax.jit(lambda x: jax.vmap(jax.value_and_grad(final))(x))(rates))

    rates, order = np.geomspace(0.1, 30, 500), np.random.default_rng(0).permutation(500)
    expected = both(rates)[:, order]
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    np.testing.assert_array_equal(both(rates[order]), expected)


def test_code_is_released_with_its_executable():
    def count():
        gc.collect()
        alone(lambda x: [x + 1])(1.0)
        return len(runtime._instances)

    before, functions = count(), [alone(lambda x, i=i: [x * i]) for i in range(2, 12)]
    assert [fn(1.0)[0] for fn in functions] == list(range(2, 12))
    assert count() >= before + 5
    del functions
    assert count() <= before + 1


PIVOTING = {
    "dominant": [[4, 1, 0], [1, 5, 2], [0, 1, 3]],
    "zero": [[0, 1, 0], [1, 0, 2], [0, 1, 3]],
    "tiny": [[1e-17, 1, 0], [1, 1, 2], [0, 1, 3]],
    "cycle": [[1e-14, 1, 0], [0, 1, 1], [1, 0, 1]],
    "cancelled": [[1, 1, 2], [1, 1 + 1e-14, 1], [2, 1, 3]],
}


@pytest.mark.parametrize("size", [3, 9, 30])
def test_a_small_inverse_recovers_from_a_bad_pivot(size):
    matrices = np.tile(np.eye(size), (len(PIVOTING), 1, 1))
    matrices[:, -3:, -3:] = list(PIVOTING.values())
    scales = np.geomspace(1e-8, 1e8, size)[:, None]

    def inverse(matrix):
        return [Inverse().factor(scales * matrix).T * scales.T]

    close(batched(inverse, 4)(matrices)[0], np.linalg.inv(matrices), 1e-12)
    close(list(map(alone(inverse), matrices)), np.linalg.inv(matrices)[:, None], 1e-12)
    assert not np.isfinite(alone(inverse)(np.zeros((size, size)))).all()


SOLVE = """
        import pickle, pathlib, jax, numpy as np, odesolve as ode
        from jax.experimental import serialize_executable

        @jax.jit
        def final(rates):
            def member(rate):
                term, steps = ode.ODETerm(lambda t, y, k: -k * y), ode.PIDController(1e-6, 1e-6)
                options = {"stepsize_controller": steps, "throw": False}
                return ode.diffeqsolve(term, ode.Tsit5(), 0, 1, None, 1.0, rate, **options).ys[0]
            return jax.vmap(member)(rates) + member(rates[0])

        rates = np.linspace(1, 2, 20, dtype=np.float32)
        def check(found):
            np.testing.assert_allclose(found, np.exp(-rates) + np.exp(-1), rtol=1e-4)
"""


@pytest.mark.slow
def test_an_export_and_an_executable_run_in_another_process(tmp_path):
    run_in_child(f"""{SOLVE}
        pathlib.Path("{tmp_path}/export").write_bytes(jax.export.export(final)(rates).serialize())
        compiled = final.lower(rates).compile()
        assert "odesolve_kernel" in compiled.as_text()
        pathlib.Path("{tmp_path}/executable").write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))
    """)
    run_in_child(f"""{SOLVE}
        check(jax.export.deserialize(bytearray(pathlib.Path("{tmp_path}/export").read_bytes())).call(rates))
        stored = pickle.loads(pathlib.Path("{tmp_path}/executable").read_bytes())
        check(serialize_executable.deserialize_and_load(*stored)(rates))
    """)


def test_what_cannot_be_exported_names_the_cure():
    def final(rate, throw=True):
        return ode.diffeqsolve(ode.ODETerm(lambda t, y, k: -k * y), ode.Euler(), 0, 1, rate, 1.0, rate, throw=throw).ys

    rates = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), float)
    with pytest.raises(ValueError, match="throw=False"):
        jax.export.export(jax.jit(jax.vmap(final)))(rates)
    with pytest.raises(ValueError, match="use `vmap`"):
        jax.export.export(jax.jit(lambda rates: ode.ensemble(lambda rate: final(rate, False), rates)))(rates)


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one():
    printed = run_in_child(f"""{SOLVE}
        import threading
        threading.Thread(target=lambda: (threading.main_thread().join(), check(final(rates)), print("solved"))).start()
    """)
    assert printed == "solved\n"


@pytest.mark.slow
def test_the_persistent_cache_spares_both_compilers(tmp_path):
    start = f"""{SOLVE}
        jax.config.update("jax_compilation_cache_dir", "{tmp_path}")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    """
    run_in_child(f"{start}\n        check(final(rates))")
    run_in_child(f"""{start}
        events = []
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
        ode._native.objects.object_code = None
        check(final(rates))
        assert any(x.endswith("cache_hits") for x in events) and not any(x.endswith("cache_misses") for x in events)
    """)
    for path in (tmp_path / "odesolve").iterdir():
        path.write_bytes(path.read_bytes()[:-99])
    run_in_child(f"{start}\n        check(final(rates))")
