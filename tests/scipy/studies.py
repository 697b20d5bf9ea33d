"""Whole scripts as people in four fields write them. Each takes a library and one parameter, and gives one number.

The library has `solve_ivp` and `odeint`. SciPy's is given tight tolerances, and steps too short to miss a pulse.
"""

import dataclasses
import functools
import math

import numpy as np
import pandas as pd
import scipy.fft
from scipy import constants, signal, stats
from scipy.integrate import simpson
from scipy.interpolate import RegularGridInterpolator, UnivariateSpline

STUDIES = {}


def study(parameter, longest_step=np.inf):
    def register(fn):
        STUDIES[fn.__name__] = fn, parameter, longest_step
        return fn

    return register


@study(1.5, longest_step=0.1)
def repeated_infusions_with_saturable_clearance(lib, duration):
    dose_times = np.arange(0, 24 * 10, 12)

    def infusion(t):
        for start in dose_times:
            if start <= t < start + duration:
                return 500 / duration
        return 0.0

    def two_compartments(t, y):
        central, peripheral, _ = y
        conc = central / 30
        exchange = 5 * (conc - peripheral / 60)
        return [infusion(t) - 90 * conc / (8 + conc) - exchange, exchange, conc]

    return lib.solve_ivp(two_compartments, [0, 240], [0, 0, 0], t_eval=[240]).y[2, -1]


@study(0.8, longest_step=0.05)
def a_dosing_record_with_a_lag(lib, lag):
    record = pd.DataFrame({"drug": list("ABAAB"), "start": [0, 6, 24, 49.5, 60], "hours": [0.5, 1, 0.5, 2, 0.25]})
    record["rate"] = [200.0, 50, 200, 40, 300]

    def model(t, y):
        rates = {"A": 0.0, "B": 0.0}
        for row in record.itertuples():
            if row.start <= t - lag < row.start + row.hours:
                rates[row.drug] += row.rate
        a, b, effect = y
        inhibition = 1 / (1 + b / 10)
        return [rates["A"] - 0.3 * inhibition * a, rates["B"] - 0.1 * b, 1 - effect * (1 + 4 * a / (20 + a))]

    return lib.solve_ivp(model, (0, 62), [0, 0, 1], t_eval=np.linspace(0, 62, 32)).y[2].sum()


@study(2.5)
def transit_absorption_by_a_gamma_density(lib, transit_time):
    def model(y, t, n, ke):
        absorbed = sum(100 * stats.gamma.pdf(t - d, n, scale=transit_time / n) for d in (0, 12, 24))
        return [absorbed - ke * y[0], 0.5 * (y[0] - y[1])]

    return lib.odeint(model, [0, 0], np.linspace(0, 36, 13), args=(4.5, 0.2))[:, 1].max()


@study(0.35, longest_step=0.25)
def an_epidemic_driven_by_mobility_data(lib, beta):
    mobility = pd.Series(1 - 0.5 * np.sin(np.arange(121) / 30) ** 2, name="mobility")
    holidays = {25, 26, 60, 95}

    def seir(t, y):
        s, e, i, _ = y
        day = int(t)
        contacts = mobility.iloc[day] * (1.8 if day in holidays else 0.7 if day % 7 >= 5 else 1)
        new = beta * contacts * s * i
        return [-new, new - e / 4, e / 4 - i / 7, i / 7]

    return lib.solve_ivp(seir, (0, 120), [0.999, 0, 0.001, 0], t_eval=[120]).y[3, 0]


@study(0.04)
def age_groups_with_a_contact_matrix(lib, chance):
    contacts = np.array([[9.0, 3, 0.5], [3, 7, 1], [0.5, 1, 2]]).view(np.matrix)
    sizes = np.array([2e5, 5e5, 2e5])

    def sir(y, t):
        s, i, _ = np.split(y, 3)
        force = chance * (contacts * (i / sizes).reshape(3, 1)).A1
        vaccinated = 2e3 * stats.norm.cdf(t, 40, 5) * np.array([0, 0.3, 0.7]) * s / sizes
        return np.concatenate([-force * s - vaccinated, force * s - i / 5, i / 5])

    y0 = np.concatenate([sizes - 10, [10] * 3, [0] * 3])
    return lib.odeint(sir, y0, [0, 150])[-1, 6:].sum()


@functools.cache
def epidemic(solve_ivp):
    def sir(t, y):
        return [-0.3 * y[0] * y[1], 0.3 * y[0] * y[1] - 0.1 * y[1]]

    return solve_ivp(sir, (0, 100), [0.99, 0.01], dense_output=True)


@study(6.0)
def hospital_beds_from_an_earlier_solve(lib, delay):
    outbreak = epidemic(lib.solve_ivp)

    def beds(t, y):
        infected = outbreak.sol(max(t - delay, 0))[1]
        return [0.05 * infected - y[0] / 9]

    return lib.solve_ivp(beds, (0, 90), [0], t_eval=[30, 90]).y.sum()


@dataclasses.dataclass
class Reactor:
    gain: float
    setpoint: float = 345.0

    def controller(self, temperature, integral):
        self.error = self.setpoint - temperature
        self.coolant = np.clip(300 + self.gain * self.error + integral, a_min=280, a_max=320)

    def rhs(self, t, y):
        ca, temperature, integral = y
        self.controller(temperature, integral)
        self.rate = 7.2e10 * math.exp(-8750 / temperature) * ca
        feed = 1.0 if t < 5 else 1.1
        heating = 350 - temperature + 209.2 * self.rate + 2.092 * (self.coolant - temperature)
        return [feed - ca - self.rate, heating, 0.5 * self.error]


@study(4.0, longest_step=0.05)
def a_stirred_tank_under_pi_control(lib, gain):
    return lib.solve_ivp(Reactor(gain).rhs, (0, 8), [0.8, 330, 0], method="BDF", t_eval=[2, 6, 8]).y[0].sum()


@study(0.7, longest_step=0.01)
def a_packed_bed_with_tabulated_kinetics(lib, cooling):
    temperatures, conversions = np.linspace(300, 500, 9), np.linspace(0, 1, 6)
    table = np.outer(np.exp((temperatures - 400) / 90), (1 - conversions) ** 1.5)
    rate_of = RegularGridInterpolator((temperatures, conversions), table, bounds_error=False, fill_value=None)
    heat_capacity = UnivariateSpline(temperatures, 1 + 0.3 * np.sqrt(temperatures / 300), s=0)

    def along_the_bed(z, y):
        conversion, temperature = y
        rate = rate_of([temperature, conversion])[0]
        return [rate, (120 * rate - cooling * (temperature - 350)) / heat_capacity(temperature)]

    return lib.solve_ivp(along_the_bed, (0, 2), [0, 360], t_eval=[2]).y[0, 0]


@study(0.6)
def a_crystalliser_with_a_size_distribution(lib, growth):
    sizes = np.linspace(0.02, 3, 41)
    seeds = stats.lognorm(0.3, scale=0.7).pdf(sizes)

    def balance(t, y):
        density, solute = y[:-1], y[-1]
        speed = growth * max(solute - 1, 0)
        slope = np.gradient(density, sizes, edge_order=2)
        change = -speed * slope + 0.01 * np.gradient(slope, sizes)
        change[0] = change[-1] = 0
        mean = np.average(sizes, weights=density)
        return np.append(change, -0.9 * speed * simpson(density * sizes**2, x=sizes) - 0.01 * mean)

    return lib.solve_ivp(balance, (0, 2), np.append(seeds, 2), t_eval=[2]).y[-1, 0]


@study(1.3, longest_step=0.01)
def a_circuit_driven_by_square_and_sawtooth_waves(lib, frequency):
    def rlc(t, y):
        charge, current = y
        source = signal.square(2 * np.pi * frequency * t, duty=0.3) + 0.5 * signal.sawtooth(3 * t)
        return [current, (source - 0.4 * current - 25 * charge) / 0.5]

    return lib.solve_ivp(rlc, (0.01, 5), [0, 0], method="DOP853", t_eval=[5]).y[0, 0]


@study(1.2)
def a_soliton_by_fourier_transforms(lib, nonlinearity):
    x = np.linspace(-10, 10, 64, endpoint=False)
    k = 2 * np.pi * scipy.fft.fftfreq(64, x[1] - x[0])

    def schrodinger(t, psi):
        return 1j * (0.5 * scipy.fft.ifft(-(k**2) * scipy.fft.fft(psi)) + nonlinearity * abs(psi) ** 2 * psi)

    psi = lib.solve_ivp(schrodinger, (0, 1), np.exp(0.5j * x) / np.cosh(x), method="RK45", t_eval=[1]).y[:, 0]
    return (abs(psi) ** 4).sum()


@study(30.0)
def a_spring_network_that_falls_to_the_ground(lib, stiffness):
    first, second = np.array([0, 1, 2, 0]), np.array([1, 2, 3, 3])

    def motion(t, y):
        height, speed = y[:4], y[4:]
        tension = stiffness * (height[second] - height[first] - 0.2 * (second - first))
        force = np.bincount(first, tension, minlength=4) - np.bincount(second, weights=tension, minlength=4)
        return np.r_[speed, force - constants.g - 0.1 * speed * abs(speed)]

    def lands(t, y):
        return y[0]

    lands.terminal = True
    return lib.solve_ivp(motion, (0, 5), [3, 3.5, 3.6, 4.2, 0, 0, 0, 0], events=lands, t_eval=[5]).t_events[0][0]
