"""A fit for each series of a panel, from a long frame to a table of estimates, against a loop in statsmodels."""

import os
import tempfile
import warnings
from functools import partial

import numpy as np
import pandas as pd
import polars as pl

import undertow as ut
from benchmarks.harness import Case
from benchmarks.suites.commands import process

TABLE, SERIES, MANY = "A fit for each series", 200, 1000
MODELS = {  # whether there is a slope, and the period
    "level": (False, None),
    "trend": (True, None),
    "trend and 4 seasons": (True, 4),
    "trend and 7 seasons": (True, 7),
    "trend and 12 seasons": (True, 12),
}
SCRIPT = """
import warnings, pandas as pd
from statsmodels.tsa.statespace.structural import UnobservedComponents
warnings.simplefilter("ignore")
rows = []
for key, y in pd.read_csv("data.csv").groupby("id")["y"]:
    rival = UnobservedComponents(y.to_numpy(), **{form})
    found = rival.fit(disp=False, return_params=True)
    rows.append((key, rival.loglike(found), *found))
pd.DataFrame(rows).rename(columns={{1: "log_likelihood"}}).to_csv("theirs.csv", index=False)
"""


def panel(rows, slope, period, gaps, rng, count=SERIES):
    """Each series has variances of its own."""

    def noise(low, high):
        return rng.uniform(low, high, (count, 1)) * rng.normal(size=(count, rows))

    y = noise(0.2, 1).cumsum(axis=1) + noise(0.5, 2)
    if slope:
        y += noise(0, 0.1).cumsum(axis=1).cumsum(axis=1)
    if period:
        changes = 0.4 * rng.normal(size=(count, rows // period + 1, period))
        y += (3 * rng.normal(size=(count, 1, period)) + changes.cumsum(axis=1)).reshape(count, -1)[:, :rows]
    return np.where(rng.random(y.shape) < gaps, np.nan, y)


def both_models(slope, period):
    model = ut.local_trend() if slope else ut.local_level()
    form = {"level": "lltrend" if slope else "llevel", "seasonal": period, "use_exact_diffuse": True}
    return model + ut.seasonal(period) if period else model, form


def long_form(series):
    return {"id": np.repeat(np.arange(len(series)), series.shape[1]), "y": series.ravel()}


def loop(series, form):
    """It is spared the frame, and all that a results object would compute."""
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    with warnings.catch_warnings(action="ignore"):
        rivals = [UnobservedComponents(y, **form) for y in series]
        return [(rival, rival.fit(disp=False, return_params=True)) for rival in rivals]


def assert_reached(table, log_likelihoods):
    """A short series may have several optima. In about one of a thousand, the rival alone finds the highest."""
    gains = np.asarray(table["log_likelihood"]) - np.asarray(log_likelihoods)
    assert set(table["status"]) == {"converged"}
    assert np.mean(gains < -1e-4) <= 0.005 and gains.min() > -0.5, np.sort(gains)


def check(table, _, answers):
    assert_reached(table, [rival.loglike(found) for rival, found in answers])


def check_files(*_):
    assert_reached(pd.read_csv("ours.csv"), pd.read_csv("theirs.csv")["log_likelihood"])


def from_frame(model, frame):
    return ut.fit_each(model, ut.Sequences(frame, by="id"), progress=False).to_frame()


def from_arrays(model, series):
    return ut.fit_each(model, list(series), progress=False).columns()


def by_size():
    for name, (slope, period) in MODELS.items():
        model, form = both_models(slope, period)
        for column, rows, gaps in (("40 rows", 40, 0), ("100 rows, gaps", 100, 0.1), ("160 rows", 160, 0)):
            series = panel(rows, slope, period, gaps, np.random.default_rng(rows))
            ours = partial(from_frame, model, pd.DataFrame(long_form(series)))
            yield Case(TABLE, name, column, ours, {"statsmodels": partial(loop, series, form)}, check)


def by_input():
    """The command line is a whole process, from CSV to CSV, and so is its rival."""
    table = f"A fit for each of {MANY:,} series of 60 rows"
    for name, components in (("level", "level"), ("trend and 4 seasons", "trend + seasonal(4)")):
        (model, form), series = both_models(*MODELS[name]), panel(60, *MODELS[name], 0, np.random.default_rng(0), MANY)
        rivals, columns = {"statsmodels": partial(loop, series, form)}, long_form(series)
        yield Case(table, name, "arrays", partial(from_arrays, model, series), rivals, check)
        yield Case(table, name, "Polars", partial(from_frame, model, pl.DataFrame(columns)), rivals, check)
        pd.DataFrame(columns).to_csv("data.csv", index=False)
        line = "-m undertow fit data.csv --by id --each -o ours.csv --components"
        rivals = {"pandas and statsmodels": process("-c", SCRIPT.format(form=form))}
        yield Case(table, name, "command line", process(*line.split(), components), rivals, check_files)


def cases():
    yield from by_size()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        yield from by_input()
