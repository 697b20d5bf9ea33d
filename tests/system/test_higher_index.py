"""DAEs of index 2 and 3, with no argument that says so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate

import odesolve as ode
from benchmarks.constrained import ANDREWS, PENDULUM, correct_digits, pendulum, pendulum_at
from tests.common import close, each, paired, solve

slow = pytest.mark.slow
TIMES = np.linspace(0, 2, 9)


@jax.jit
def swung(y0, t1, tolerance):
    controller, saveat = ode.PIDController(tolerance, tolerance), ode.SaveAt(ts=TIMES * t1 / 2)
    options = {"solver": ode.Radau5(), "controller": controller, "saveat": saveat, "max_steps": 10**6}
    return solve(PENDULUM.term, 0, t1, y0, PENDULUM.args, **options).ys


def test_a_pendulum_from_a_wrong_guess_of_its_tension():
    close(swung(np.array([1.0, 0, 0, 0, -50]), 2.0, 1e-9), pendulum_at(TIMES))


def test_no_constraint_drifts_over_a_thousand_swings():
    x, z, u, w, _ = swung(PENDULUM.y0, 2400.0, 1e-6).T
    close([x**2 + z**2, x * u + z * w], [[1] * 9, [0] * 9], 2e-6)


def test_positions_move_to_the_nearest_point_and_velocities_keep_their_tangential_part():
    close(swung(np.array([3.0, -4, 5, 0, 0]), 2.0, 1e-9)[0], [0.6, -0.8, 3.2, 2.4, 16 + 9.81 * 0.8])


@paired(quick=0, solver=[ode.BDF(), ode.Radau5(), ode.Rodas5P()], mode=[jax.jacrev, jax.jacfwd])
def test_derivatives_of_a_pendulum_whose_mass_matrix_is_made_under_jit(solver, mode):
    def final(p):
        gravity, length, angle, mass = p
        term = ode.ODETerm(
            lambda t, y, _: pendulum(t, y, (mass * gravity, length)),
            mass_matrix=jnp.diag(jnp.array([1, 1, mass, mass, 0])),
        )
        y0 = jnp.array([jnp.sin(angle), -jnp.cos(angle), 0, 0, 0])
        return solve(term, 0, 1, y0, solver=solver, max_steps=10**5).ys[0]

    def exact(p):
        return pendulum_at(1.0, *p[:3]) * [1, 1, 1, 1, p[3]]

    p = np.array([9.81, 1.3, 1.0, 2.0])
    differences = np.stack([(exact(p + e) - exact(p - e)) / 2e-6 for e in 1e-6 * np.eye(4)], 1)
    close(jax.jit(mode(final))(p), differences, 1e-4 if isinstance(solver, ode.Rodas5P) else 1e-5)


@slow
def test_andrews_squeezer():
    options = {"solver": ode.BDF(), "saveat": ode.SaveAt(t0=True, t1=True)}
    start, end = solve(ANDREWS.term, 0, ANDREWS.t1, ANDREWS.y0, ANDREWS.args, **options).ys
    close(start[14:], [98.56687039624109, -6.122688344255663, 0, 0, 0, 0])
    assert correct_digits(ANDREWS, end) > 8
    close(end, ANDREWS.reference, 1e-5)


def divider(source):
    """Capacitors of 1 and 3 in series across a source, with a resistor across the second."""

    def residual(t, y, yp, p):
        (top, middle, current), (top_rate, middle_rate, _) = y, yp
        return [top_rate - middle_rate - current, 3 * middle_rate + middle - current, top - source(t, p)]

    return ode.ResidualTerm(residual)


def after_ramp(t, start, length):
    """The middle voltage, once the source has risen by 1."""
    return (1 - jnp.exp(-length / 4)) / length * jnp.exp((start + length - t) / 4)


@paired(
    source=[
        lambda t, at: jnp.where(t > at, 1.0, 0.0),
        lambda t, at: jnp.interp(t, jnp.stack([at, at + 0.5]), jnp.array([0.0, 1.0])),
        lambda t, at: jnp.clip(2 * (t - at), 0, 1),
    ],
    length=[1e-9, 0.5, 0.5],
    solver=[ode.BDF(), ode.Radau5()],
)
def test_a_source_across_capacitors_shares_its_charge_at_a_jump_or_a_kink(source, length, solver):
    def final(at):
        return solve(divider(source), 0, 2, np.zeros(3), at, solver=solver).ys[0, 1]

    close(jax.jvp(final, (0.7,), (1.0,)), jax.jvp(lambda at: after_ramp(2, at, length), (0.7,), (1.0,)), 1e-6)


@each(ode.BDF(), ode.Radau5())
def test_hidden_constraints_hold_after_events_under_vmap(solver):
    """At the bottom it is struck upwards, which the rod takes, and its speed is halved."""

    def swing(angle):
        event = ode.Event(
            lambda t, y, _: y["q"][0], effect=lambda t, y, _: y | {"v": y["v"] / 2 + np.array([0, 5])}, max_events=2
        )

        def residual(t, y, yp, _):
            return yp["q"] - y["v"], yp["v"] + y["force"] * y["q"] + np.array([0, 9.81]), y["q"] @ y["q"] - 1

        y0 = {"q": jnp.stack([jnp.sin(angle), -jnp.cos(angle)]), "v": np.zeros(2), "force": 0.0}
        sol = solve(ode.ResidualTerm(residual), 0, 1, y0, solver=solver, event=event, saveat=ode.SaveAt(dense=True))
        return sol.event_ys["v"][0], sol.evaluate(1.0)

    angles = np.array([0.5, 1.2])
    before, end = jax.vmap(swing)(angles)
    energy = 9.81 * (1 - np.cos(angles))
    close(before[:, 0], -np.sqrt(2 * energy), 1e-6)
    close(np.sum(end["v"] ** 2, 1) / 2 + 9.81 * (1 + end["q"][:, 1]), energy / 4, 1e-6)
    close(end["force"], np.sum(end["v"] ** 2, 1) - 9.81 * end["q"][:, 1], 1e-6)


@slow
def test_an_input_is_found_from_the_output_that_it_must_give():
    """It has index 4, and the algebraic x₀ is in a constraint that is differentiated."""

    def residual(t, y, yp, _):
        return [y[0] - 2 * y[1], y[0] - jnp.sin(t), yp[1] - y[2], yp[2] - y[3], yp[3] - y[4]]

    ys = solve(ode.ResidualTerm(residual), 2, 0, np.ones(5), solver=ode.Radau5(), saveat=ode.SaveAt(ts=TIMES[::-1])).ys
    sin, cos = np.sin(TIMES[::-1]), np.cos(TIMES[::-1])
    close(ys.T, np.array([2 * sin, sin, cos, -sin, -cos]) / 2)


@each(ode.BDF(), ode.Radau5())
def test_a_sparse_chain_of_links(solver):
    """The reference has the links' angles for its coordinates."""
    n, start = 30, np.where(np.arange(30) < 15, 0.0, 0.5)

    def field(t, y, gravity):
        (q, v), forces = y[: 4 * n].reshape(2, n, 2), y[4 * n :]
        links = jnp.diff(q, axis=0, prepend=0)
        pulls = jnp.diff(forces[:, None] * links, axis=0, append=0) - gravity * np.array([0, 1])
        return jnp.concatenate([v.ravel(), pulls.ravel(), jnp.sum(links**2, 1) - 1])

    def in_angles(t, y, gravity):
        (angles, spins), below = y.reshape(2, n), n - np.maximum.outer(np.arange(n), np.arange(n))
        between = np.subtract.outer(angles, angles)
        torques = -(below * np.sin(between)) @ spins**2 - gravity * below.diagonal() * np.sin(angles)
        return np.r_[spins, np.linalg.solve(below * np.cos(between), torques)]

    def reference(gravity):
        y = scipy.integrate.solve_ivp(
            in_angles, (0, 1), np.r_[start, 0 * start], args=(gravity,), rtol=1e-11, atol=1e-11
        ).y
        return np.sin(y[:n, -1]).sum()

    def tip(gravity):
        y0 = np.r_[np.cumsum(np.c_[np.sin(start), -np.cos(start)], 0).ravel(), np.zeros(3 * n)]
        term = ode.ODETerm(field, mass_matrix=np.arange(5 * n) < 4 * n)
        return solve(term, 0, 1, y0, gravity, solver=solver, max_steps=10**4).ys[0, 2 * n - 2]

    close(jax.value_and_grad(tip)(9.81), [reference(9.81), (reference(9.811) - reference(9.809)) / 2e-3], 1e-5)


def test_a_structurally_singular_system_names_its_equations_and_unknowns():
    term = ode.ODETerm(lambda t, y, _: jnp.stack([y[1] + y[2], y[0] - t, y[0] ** 2 - t]), mass_matrix=[1, 0, 0])
    with pytest.raises(ValueError, match=r"too few unknowns in equations 1 and 2.*`y\[1\]`, `y\[2\]`"):
        solve(term, 0, 1, np.ones(3), solver=ode.BDF())


@paired(quick=0, jit=[jax.jit, lambda fn: fn])
def test_an_index_that_the_pattern_hides_names_its_equations(jit):
    """The difference of the last two is a constraint on y₀ alone."""

    def field(t, y, _):
        return jnp.stack([y[1], y[3] - t, 0.1 * (y[1] + 3 * y[2]) + y[0] - 1, 0.1 * y[1] + 0.3 * y[2]])

    term = ode.ODETerm(field, mass_matrix=[1, 0, 0, 0])
    with pytest.raises(Exception, match="The fault is in equations 2 and 3,"):
        jit(lambda y0: solve(term, 0, 1, y0, solver=ode.BDF()).ys)(np.array([1.0, 0, 0, 0])).block_until_ready()


@slow
def test_index_1_keeps_its_charges_although_the_pattern_suggests_index_2():
    mass = np.array([[1.0, -1, 0], [-1, 1, 0], [0, 0, 0]])
    term = ode.ODETerm(lambda t, y, _: jnp.stack([y[2], -y[1], y[0] - 1]), mass_matrix=mass)
    ys = solve(term, 0, 1, np.zeros(3), solver=ode.BDF(), saveat=ode.SaveAt(t0=True, t1=True)).ys
    close(ys, [[1, 1, 1], [1, np.exp(-1), np.exp(-1)]])
