"""Fits in continuous time, against the recorded times of R's msm 1.8.2 on its own examples.

msm climbs from starting values that its user supplies, and so does `fit`. `learn` has none. The data are not part of
the project, so without them there are no cases.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import undertow as ut
from benchmarks.harness import Case

TABLE = "Continuous time, against the recorded times of msm"
STUDIES = Path(__file__).parents[3] / "shared" / "studies"
# Rough starting values, such as a user would give msm.
TWO_WAY = np.array([[0, 0.25, 0, 0.25], [0.166, 0, 0.166, 0.166], [0, 0.25, 0, 0.25], [0, 0, 0, 0]])
ONE_WAY = np.array([[0, 0.148, 0, 0.0171], [0, 0, 0.202, 0.081], [0, 0, 0, 0.126], [0, 0, 0, 0]])
CONFUSION = np.array([[0.9, 0.1, 0, 0], [0.1, 0.8, 0.1, 0], [0, 0.1, 0.9, 0], [0, 0, 0, 1]])
GRADES = [1, 2, 3, 4]


def pair(row, expected, data, model, learn, first_rows=0.0, **options):
    """`first_rows` is the part of the log-likelihood that msm leaves out."""

    def checked(job):
        fit = job()
        assert fit.converged and abs(2 * (fit.log_likelihood - first_rows) + expected["minus2loglik"]) < 1e-4

    jobs = {"fit": partial(model.fit, data, **options), "learn": partial(ut.HMM.learn, data, **learn | options)}
    for column, job in jobs.items():
        yield Case(TABLE, row, column, partial(checked, job), {}, print, {"msm": expected["r_default_fit_cpu_s"]})


def graded(start, rates, confusion):
    return ut.HMM(start, rates, {"state": ut.Categorical(confusion, GRADES)}, GRADES)


def heart_transplants(table, expected):
    first = ~table.patient.duplicated()
    for name, case in expected.items():
        exact, known = [] if name == "panel" else [4], "sure" if name.endswith("known") else None
        rates, confusion = (ONE_WAY, CONFUSION) if "confusion" in case else (TWO_WAY, np.eye(4))
        rows = table.assign(sure=table.state.where(first), state=table.state.mask(first)) if known else table
        moves = ut.Rates.of(observed="state", allowed=rates > 0, misclassified=confusion > 0, exact=exact)
        model, data = graded([1, 0, 0, 0], ut.Rates(rates, exact), confusion), ut.Sequences(rows, "patient", "years")
        yield from pair(f"cav, {name.replace('_', ' ')}", case, data, model, {"transition": moves}, known=known)


def lung_function(table, expected):
    data = ut.Sequences(table.assign(first=np.where(table.patient.duplicated(), np.nan, 0)), "patient", "days")
    rates = ut.Rates([[0, np.exp(-6), np.exp(-9)], [0, 0, np.exp(-6)], [0, 0, 0]], exact=2)
    fev = ut.Regression([100, 54, 0], [[-8]] * 3, [16, 18, 1], inputs="acute")
    model = ut.HMM([1, 0, 0], rates, {"fev": fev, "dead": ut.Categorical([[1, 0], [1, 0], [0, 1]])})
    moves = ut.Rates.of(allowed=rates.generator > 0, exact=2, event="dead")
    learn = {"transition": moves, "emission": {"fev": ut.Regression.of(inputs="acute")}}
    yield from pair("fev", expected["gaussian_hidden"], data, model, learn, known="first", tied="coefficients")


def arthritis(table, expected):
    table, inputs = table.dropna(), ["hieffusn", "ollwsdrt"]
    counts = table.groupby("patient").state.first().value_counts().to_numpy()
    model = graded([1 / 3, 1 / 3, 1 / 3, 0], ut.Rates(np.eye(4, k=1) / 10, inputs=inputs), np.eye(4))
    learn = {"transition": ut.Rates.of(observed="state", allowed=np.eye(4, k=1)), "covariates": inputs}
    data, tied = ut.Sequences(table, "patient", "time"), {"hieffusn": True, "ollwsdrt": np.diag([1, 1, 2], 1)}
    yield from pair(
        "psor", expected["covariates"], data, model, learn, counts @ np.log(counts / counts.sum()), tied=tied
    )


def cases():
    if STUDIES.exists():
        references = json.loads((STUDIES / "references.json").read_text())
        for name, study in {"cav": heart_transplants, "fev": lung_function, "psor": arthritis}.items():
            expected = {case["name"]: case["reproduced"] for case in references[name]["cases"]}
            yield from study(pd.read_csv(STUDIES / f"{name}.csv"), expected)
