"""What is recorded of a function that reads pandas' tables, against the function itself."""

import operator

import jax
import numpy as np
import pandas as pd
import pytest

import odesolve
from odesolve._numpy.graph import SEARCH, in_order
from odesolve._numpy.libraries import catalogue
from odesolve._numpy.refusals import SideEffectError, UntraceableError
from tests.common import close
from tests.recorder.test_libraries import TIGHT, TS, agree, check_entries, recorded, slow

FRAME = pd.DataFrame(
    {"time": [0, 0.5, 2, 1, 4, 3], "k": np.cos(np.arange(6)), "day": np.arange(6), "name": list("abcdef")}
)
K, SORTED, FINITE = FRAME.k, FRAME.time.sort_values(), TS[:-1]
SHIFTED, NAMED = FRAME.set_axis(np.arange(2, 8)), FRAME.set_index("name")
SHUFFLED, WITH_NAN = FRAME.set_axis([3, 1, 0, 2, 7, 5]), K.where(K > 0)
YEAR = pd.DataFrame({"start": np.arange(365.0), "end": np.arange(365.0) + 1, "rate": 2.0 * (np.arange(365) == 200)})


def by_tuples(t, y):
    for row in FRAME.itertuples():
        if row.day <= t < row.day + 0.5:
            return row.k * y + row.Index
    return y


def by_records(t, y):
    rows = FRAME.to_dict("records")
    rows[0]["k"] += 1
    return sum(row["k"] for row in rows if t > row["time"]) * y


CASES = {
    "pandas.DataFrame": [
        lambda t, y: FRAME.loc[int(t), "k"] + FRAME.iat[int(t), 2],
        lambda t, y: SHIFTED.at[int(t), "k"],
        lambda t, y: SHUFFLED.loc[int(t), "k"],
        lambda t, y: FRAME.iloc[int(t)].k * (FRAME.name.iloc[int(t)] < "c"),
    ],
    "pandas.Series": [
        lambda t, y: K.iloc[int(t) - 3] + K.iat[np.argmax(y)],
        lambda t, y: K[int(t) - 1],
        lambda t, y: SHUFFLED.k[int(t)],
        lambda t, y: WITH_NAN.loc[int(t)],
        lambda t, y: np.interp(t, SORTED, K) + np.searchsorted(SORTED, t, side="right") + np.dot(K, y),
        lambda t, y: np.asarray(K) * y + y @ K,
        lambda t, y: FRAME.k * y,
        lambda t, y: np.asarray(np.exp(-t * K) / (FRAME.day + 1) - y * FRAME.time**2),
        lambda t, y: [(K * y).sum(), np.sum(K * t), (K * t).mean(), (K * t).max(), np.min(K + y), (K * y).iloc[-1]],
        lambda t, y: [(y * K).argmax(), (SHIFTED.k * y).idxmin(), ((FRAME.time < t) & (K > 0)).sum()],
        lambda t, y: np.where(FRAME.time < t, K, 0) + (K * t).to_numpy() + (K * int(t)).std(),
    ],
    "pandas.Index": [lambda t, y: np.searchsorted(SHIFTED.index, t) + np.interp(t, SHIFTED.index, K)],
    "pandas.RangeIndex": [lambda t, y: np.dot(FRAME.index, y)],
    "pandas.Series.dot": [lambda t, y: K.dot(y) + K.dot(K * t)],
    "pandas.Series.searchsorted": [lambda t, y: SORTED.searchsorted(t) + SORTED.searchsorted(y, side="right")],
    "pandas.Index.searchsorted": [lambda t, y: SHIFTED.index.searchsorted(t, "right")],
    "pandas.RangeIndex.searchsorted": [lambda t, y: FRAME.index.searchsorted(t)],
    "pandas.DataFrame.itertuples": [
        by_tuples,
        lambda t, y: sum(k for time, k, *_ in FRAME.itertuples(index=False, name=None) if t > time),
    ],
    "pandas.DataFrame.iterrows": [lambda t, y: sum(i * row["k"] for i, row in FRAME.iterrows() if t > row.time)],
    "pandas.DataFrame.to_dict": [by_records, lambda t, y: FRAME.to_dict()["k"][1] * t],
}
NEAREST = [
    lambda t, y: K.iloc[(FRAME.time - t).abs().argmin()],
    lambda t, y: SHIFTED.loc[(SHIFTED.time - t).abs().idxmin(), "k"],
    lambda t, y: FRAME.loc[(t - FRAME.day).abs().idxmin()]["k"],
    lambda t, y: NAMED.k[(NAMED.time - t).abs().idxmin()],
    lambda t, y: SHUFFLED.k.loc[((SHUFFLED.time - t) ** 2).idxmin()],
    lambda t, y: FRAME.iloc[np.argmin(np.abs(FRAME["time"] - t))].k,
    lambda t, y: K.values[abs(FRAME.time - t).values.argmin()],
]


def test_every_entry_has_a_case():
    assert CASES.keys() == {x for x in catalogue.FUNCTIONS | catalogue.OBJECTS if x.startswith("pandas.")}


@slow
def test_models(monkeypatch):
    check_entries(CASES, monkeypatch, ts=FINITE)


def test_the_nearest_row_is_found_by_a_search():
    for fn in NEAREST:
        assert any(node.op is SEARCH for node in in_order(recorded(fn)))
    agree(NEAREST, FINITE)


def active_rows(t, y):
    rows = FRAME[(FRAME.time <= t) & (t < FRAME.time + 0.75)]
    return y if rows.empty else rows.k.iloc[0] * len(rows) * y


def test_rows_that_the_time_selects():
    fns = [
        active_rows,
        lambda t, y: FRAME.loc[FRAME.time <= t, "k"].iloc[-1],
        lambda t, y: K[~(t > FRAME.time) | (FRAME.day == 1)].sum() + FRAME[FRAME.day.values != int(t)].k.sum(),
        lambda t, y: K.loc[SORTED.lt(9) & (t > SORTED)].sum(),
    ]
    agree(fns, FINITE)


def test_a_refusal_names_the_indexer_as_it_is_typed():
    with pytest.raises(UntraceableError, match=r"calls `\.loc\[\.\.\.\]`"):
        recorded(lambda t, y: K.loc[t])


def test_a_reduction_passes_over_nan():
    agree([lambda t, y: [getattr(np.sqrt(K + t), name)() for name in ("sum", "mean", "max", "min")]], TS + 1.9)
    agree([lambda t, y: np.sqrt(K + t).argmin()], TS - 0.1)


def test_a_long_series_is_read_with_no_enumeration():
    series = pd.Series(np.arange(20_000.0))
    assert len(in_order(recorded(lambda t, y: series.iloc[int(t)] + series[int(t)], (0, 19_999)))) < 50


@pytest.mark.parametrize("name", ["itertuples", "iterrows", "to_dict"])
def test_rows_are_made_once(name, monkeypatch):
    calls, method = [], getattr(pd.DataFrame, name)

    def counted(*args, **options):
        calls.append(1)
        return method(*args, **options)

    counted.__name__, counted.__module__ = name, method.__module__
    monkeypatch.setattr(pd.DataFrame, name, counted)
    recorded(CASES[f"pandas.DataFrame.{name}"][0])
    assert len(calls) == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda t, y: K * t + SHIFTED.k,
        lambda t, y: K * t + SHUFFLED.k * t,
        lambda t, y: (WITH_NAN * t).sum(),
        lambda t, y: (K * t).std(),
        lambda t, y: np.var(K * t),
        lambda t, y: (K * t).sum(skipna=False),
        lambda t, y: (K * t)[0],
        lambda t, y: 1 in K * t,
        lambda t, y: FRAME.day // t,
        lambda t, y: K.astype("Float64") * t,
        lambda t, y: K.astype(np.float32) * t,
        lambda t, y: FRAME[["k"]] * t,
        lambda t, y: K.loc[t],
        lambda t, y: K[y > K].sum(),
        lambda t, y: operator.iadd(K * t, 1),
        lambda t, y: operator.iadd(y, K),
        lambda t, y: (K * t).values.fill(0),
    ],
)
def test_refusals(fn):
    with pytest.raises(UntraceableError) as caught:
        recorded(fn)
    assert not caught.value.reason.startswith("raises")


@pytest.mark.parametrize(
    "change",
    [
        lambda x, k: operator.setitem(x, "k", 0),
        lambda x, k: operator.setitem(x.loc, (0, "k"), 0),
        lambda x, k: operator.setitem(k.iloc, 0, 0),
        lambda x, k: operator.delitem(x, "k"),
        lambda x, k: setattr(x, "k", 0),
        lambda x, k: setattr(x.index, "name", "row"),
        lambda x, k: operator.ipow(k, 2),
        lambda x, k: x.insert(0, "new", 1),
        lambda x, k: pd.DataFrame.insert(x, 0, "new", 1),
        lambda x, k: x.isetitem(0, 1),
        lambda x, k: x.update(x * 2),
        lambda x, k: k.update(k * 2),
        lambda x, k: x.pop("k"),
        lambda x, k: x.pipe(lambda z: z.pop("k")),
        lambda x, k: x.drop(columns="k", inplace=True),
        lambda x, k: x._set_value(0, "k", 9),
        lambda x, k: np.negative(k, out=k),
        lambda x, k: np.negative(k, k),
        lambda x, k: np.add.at(k, 0, 1),
        lambda x, k: np.clip(k, 0, 0.1, out=k),
        lambda x, k: k.values.fill(0),
        lambda x, k: np.asarray(k).fill(0),
        lambda x, k: k.to_numpy().fill(0),
        lambda x, k: np.asarray(x).fill(0),
    ],
)
def test_nothing_changes_a_table(change):
    frame, series = FRAME[["time", "k"]].copy(), K.copy()
    with pytest.raises(UntraceableError) as caught:
        recorded(lambda t, y: [change(frame, series), y][1])
    assert isinstance(caught.value, SideEffectError) or "whose memory" in caught.value.reason
    pd.testing.assert_frame_equal(frame, FRAME[["time", "k"]])
    pd.testing.assert_series_equal(series, K)


@slow
@pytest.mark.filterwarnings("error")
def test_a_pulse_of_three_days():
    doses = pd.Series(1.0 * (abs(np.arange(366) - 200) <= 1))

    def total(size):
        return odesolve.solve_ivp(lambda t, y: size * doses.iloc[int(t)], (0, 365), [0.0], t_eval=[365]).y[0, 0]

    close(total(2.0), 6, 1e-9)
    close(jax.jit(jax.value_and_grad(total))(2.0), (6, 3), 1e-9)


@slow
@pytest.mark.filterwarnings("error")
def test_a_pulse_of_one_day_in_a_loop_over_rows():
    def field(t, y):
        for row in YEAR.itertuples():
            if row.start <= t < row.end:
                return row.rate - 0.01 * y
        return 0

    close(odesolve.solve_ivp(field, (0, 365), [0.0], **TIGHT).y[0, -1], 200 * (1 - np.exp(-0.01)) * np.exp(-1.64))
