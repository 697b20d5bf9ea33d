"""Solve a qubit with dynamiqs on odesolve, and print the answers as JSON."""

import importlib
import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import odesolve

RATE, DT, PULSE_END, TS = 0.7, 1 / 64, 0.6, np.linspace(0, 1, 5)


def answers(dq):
    methods, gradients = dq.method, dq.gradient

    def spin(hamiltonian, **options):
        return dq.sesolve(hamiltonian, dq.excited(), TS, exp_ops=[dq.sigmaz()], **options).expects[0].real

    def population(rate, **options):
        jumps, excited = [jnp.sqrt(rate) * dq.sigmam()], dq.excited()
        return dq.mesolve(dq.sigmaz(), jumps, excited, TS, exp_ops=[excited.todm()], **options).expects[0].real

    def pulsed(end):
        return spin(dq.pwc(jnp.array([0, end]), jnp.array([RATE]), dq.sigmax() / 2), gradient=gradients.Forward())

    euler = partial(population, method=methods.Euler(DT))
    found = {
        "sesolve": jax.vmap(lambda rate: spin(rate * dq.sigmax() / 2))(jnp.array([RATE, 2 * RATE])),
        "default gradient": jax.grad(lambda rate: population(rate)[-1])(RATE),
        "Forward": jax.jvp(pulsed, (PULSE_END,), (1.0,)),
        "BackwardCheckpointed": jax.grad(lambda x: euler(x, gradient=gradients.BackwardCheckpointed(4))[-1])(RATE),
        "Direct": jax.grad(lambda x: euler(x, gradient=gradients.Direct())[-1])(RATE),
        "HigherOrder": jax.hessian(lambda x: euler(x, gradient=gradients.HigherOrder())[-1])(RATE),
    }
    adaptive = [getattr(methods, name)() for name in ("Dopri5", "Kvaerno5")]
    for method in (*adaptive, methods.Rouchon1(DT), methods.Rouchon2(dt=DT), methods.Rouchon3(dt=DT)):
        found[type(method).__name__] = population(RATE, method=method)
    found["adaptive Rouchon2"] = population(RATE, method=methods.Rouchon2())
    return found


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    odesolve.replace_diffrax()
    dynamiqs = importlib.import_module("dynamiqs")
    dynamiqs.set_precision("double")
    print(json.dumps({name: np.asarray(value).tolist() for name, value in answers(dynamiqs).items()}))
