"""A fit for each series of a panel, from a long frame to a table of estimates, against a loop in statsmodels."""

import warnings

import numpy as np
import pandas as pd

import undertow as ut
from benchmarks.harness import Case

TABLE, SERIES = "A fit for each series", 200
MODELS = {  # whether there is a slope, and the period
    "level": (False, None),
    "trend": (True, None),
    "trend and 4 seasons": (True, 4),
    "trend and 7 seasons": (True, 7),
    "trend and 12 seasons": (True, 12),
}


def panel(rows, slope, period, gaps, rng):
    """Each series has variances of its own."""

    def noise(low, high):
        return rng.uniform(low, high, (SERIES, 1)) * rng.normal(size=(SERIES, rows))

    y = noise(0.2, 1).cumsum(axis=1) + noise(0.5, 2)
    if slope:
        y += noise(0, 0.1).cumsum(axis=1).cumsum(axis=1)
    if period:
        changes = 0.4 * rng.normal(size=(SERIES, rows // period + 1, period))
        y += (3 * rng.normal(size=(SERIES, 1, period)) + changes.cumsum(axis=1)).reshape(SERIES, -1)[:, :rows]
    return np.where(rng.random(y.shape) < gaps, np.nan, y)


def cases():
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    for name, (slope, period) in MODELS.items():
        model = ut.local_trend() if slope else ut.local_level()
        model = model + ut.seasonal(period) if period else model
        form = {"level": "lltrend" if slope else "llevel", "seasonal": period, "use_exact_diffuse": True}
        for column, rows, gaps in (("40 rows", 40, 0), ("100 rows, gaps", 100, 0.1), ("160 rows", 160, 0)):
            series = panel(rows, slope, period, gaps, np.random.default_rng(rows))
            frame = pd.DataFrame({"id": np.repeat(np.arange(SERIES), rows), "y": series.ravel()})

            def ours(model=model, frame=frame):
                return ut.fit_each(model, ut.Sequences(frame, by="id"), progress=False).to_frame()

            def theirs(series=series, form=form):
                """It is spared the frame, and all that a results object would compute."""
                with warnings.catch_warnings(action="ignore"):
                    rivals = [UnobservedComponents(y, **form) for y in series]
                    return [(rival, rival.fit(disp=False, return_params=True)) for rival in rivals]

            def check(table, _, answers):
                """A few short series have two optima, and either side may end at the lower."""
                gains = table["log_likelihood"].to_numpy() - [rival.loglike(found) for rival, found in answers]
                assert (table["status"] == "converged").all()
                assert gains.mean() > -1e-6 and np.mean(gains < -1e-4) <= 0.02, np.sort(gains)

            yield Case(TABLE, name, column, ours, {"statsmodels": theirs}, check)
