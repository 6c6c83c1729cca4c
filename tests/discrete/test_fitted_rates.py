"""Continuous time with exact states, covariates and fits, against plain matrix exponentials and published results."""

import json
import pickle
from datetime import timedelta
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import integrate, linalg, optimize, stats

import undertow as ut

STUDIES = Path(__file__).parents[3] / "shared" / "studies"
LABELS = ["well", "ill", "dead"]
GENERATOR = np.array([[0, 0.3, 0.05], [0.1, 0, 0.4], [0, 0, 0]])
SEEN = ut.HMM([0.7, 0.3, 0], ut.Rates(GENERATOR, exact="dead"), {"grade": ut.Categorical(np.eye(3), LABELS)}, LABELS)


def panel(table):
    return ut.Sequences(table, by="id", time="t")


def simulated(model, count=150, seed=0):
    """Visits up to the first that shows death."""
    frame = pd.DataFrame(model.sample(times=[0, 0.7, 2, 2.5, 4, 7], draws=count, rng=seed).columns())
    frame = frame.rename(columns={"draw": "id", "time": "t"}).astype({"state": str})
    return frame[(frame.state == "dead").groupby(frame.id).cumsum() <= 1].drop(columns="state")


def random_case(seed):
    """A model whose last state is exact, with covariates, and visits with gaps, blank rows and rows after death."""
    rng = np.random.default_rng(seed)
    size = int(rng.integers(3, 6))
    rates = rng.choice([0.05, 0.5, 0.5, 8], (size, size)) * (1 - np.eye(size))  # equal and stiff ones among them
    rates[np.tril(rng.random((size, size)) < 0.6)] = rates[-1] = 0
    confusion = linalg.block_diag(rng.dirichlet(np.ones(size - 1), size - 1), 1)
    law = ut.Rates(rates, size - 1, coefficients=rng.normal(0, 0.4, (size, size, 2)), inputs=["u", "v"])
    emission = {"y": ut.Gaussian(rng.normal(0, 2, size), 1), "c": ut.Categorical(confusion)}
    model, parts = ut.HMM([*rng.dirichlet(np.ones(size - 1)), 0], law, emission), []
    for patient in range(12):
        rows = int(rng.integers(1, 8))
        part = pd.DataFrame({"id": patient, "t": rng.choice([0.01, 0.25, 0.5], rows).cumsum()})
        part = part.assign(y=rng.normal(0, 2, rows), c=1.0 * rng.integers(size - 1, size=rows))
        part = part.assign(u=rng.normal(size=rows), v=patient % 2)
        part.loc[(death := int(rng.integers(1, 9))) :, ["y", "c"]] = np.nan, size - 1
        part[["y", "c"]] = part[["y", "c"]].mask((rng.random((rows, 2)) < 0.3) & (np.arange(rows) != death)[:, None])
        parts.append(part)
    return model, pd.concat(parts, ignore_index=True)


def oracle(model, table):
    """The log-likelihood, and the smoothed states."""
    law, size, total, smoothed = model.transition, len(model.start), 0.0, []
    for _, part in table.groupby("id"):
        rows, factors, ended = list(part.itertuples()), [], False
        for before, row in zip([None, *rows], rows, strict=False):
            seen = np.ones(size) if np.isnan(row.c) else model.emission["c"].probs[:, int(row.c)]
            if not np.isnan(row.y):
                seen = seen * stats.norm.pdf(row.y, model.emission["y"].mean, model.emission["y"].sd)
                seen[-1] = 0
            if before is None:
                factors.append(np.diag(model.start * seen))
                continue
            rates = np.maximum(law.generator, 0) * np.exp(law.coefficients @ [before.u, before.v])
            move = linalg.expm((rates - np.diag(rates.sum(axis=1))) * (row.t - before.t))
            if row.c == size - 1 and not ended:
                move, ended = move @ rates, True
            factors.append(move * seen)
        forward, backward = [np.ones(size)], [np.ones(size)]
        for ahead, behind in zip(factors, factors[::-1], strict=True):
            forward, backward = [*forward, forward[-1] @ ahead], [behind @ backward[0], *backward]
        total += np.log(forward[-1].sum())
        smoothed += list(np.multiply(forward, backward)[1:] / forward[-1].sum())
    return total, np.array(smoothed)


@pytest.mark.parametrize("seed", range(8))
def test_random_models_equal_the_oracle(seed):
    model, table = random_case(seed)
    total, smoothed = oracle(model, table)
    assert model.log_likelihood(panel(table)) == approx(total, rel=1e-10)
    assert model.smooth(panel(table)).probs == approx(smoothed, abs=1e-10)
    assert model.fit(panel(table), max_iter=0).log_likelihood == approx(total, rel=1e-10)


@pytest.mark.parametrize("seed", range(4))
@np.errstate(all="ignore")  # as in the driver
def test_the_gradient_is_that_of_the_oracle_by_either_pass(seed):
    model, table = random_case(seed)
    fit = model.fit(panel(table), max_iter=0)
    learner, laws, shard = fit._learner, fit._parameters, fit._surface.data.shard
    vector = learner.pack(laws)
    way = 1e-5 * np.random.default_rng(seed).normal(size=len(vector))
    high, low = (oracle(learner.model(learner.unpack(vector + step, laws)), table)[0] for step in (way, -way))
    for statistics in (learner.statistics, super(type(learner), learner).statistics):
        assert learner.gradient(laws, statistics(laws, shard)[1]) @ way == approx((high - low) / 2, rel=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_states_at_other_times_are_those_of_blank_visits(seed):
    model, table = random_case(seed)
    asked = pd.DataFrame({"id": np.arange(12).repeat(3), "t": [0.503, 0.9001, 7.0] * 12})
    merged = pd.concat([table, asked]).reset_index(drop=True).sort_values(["id", "t"])
    merged[["u", "v"]] = merged[["u", "v"]].ffill()
    expected = oracle(model, merged)[1][merged.index >= len(table)]
    for at in ([-1, 0.503, 0.9001, 7.0], panel(asked.assign(x=0))):
        found = model.smooth(panel(table), at=at)
        assert found.probs == approx(expected, abs=1e-10) and found.index.times.tolist() == asked.t.tolist()
    assert model.smooth(panel(table), at=panel(table)).probs == approx(model.smooth(panel(table)).probs, abs=1e-12)


@pytest.mark.parametrize("lag", [0, 2])
def test_a_stream_and_the_predictions_do_not_know_of_a_death_before_it(lag):
    model, table = random_case(1)
    for _, part in table.groupby("id"):
        stream, predicted = model.stream(lag), model.predict(panel(part)).probs
        for at, row in enumerate(part.to_dict("records")):
            cells = {name: row[name] for name in "ycuv"}
            blank = part[: at + 1].copy()
            blank.loc[blank.index[-1], ["y", "c"]] = np.nan
            assert predicted[at] == approx(oracle(model, blank)[1][-1], abs=1e-10)
            stream.update(cells, row["t"])
            stream = pickle.loads(pickle.dumps(stream)) if at == 3 else stream
        assert stream.log_likelihood == approx(oracle(model, part)[0])


def test_a_forecast_uses_each_rows_covariates_for_the_next_interval_and_measures_only_the_living():
    model, table = random_case(2)
    past = table[table.id == 0][:1].assign(c=0.0)
    found = model.forecast(
        ut.Sequences(past.drop(columns="id"), time="t", step=1), 2, inputs={"u": [2, 9], "v": [1, 9]}
    )
    later = pd.concat([past, pd.DataFrame({"id": 0, "t": past.t.item() + np.array([1, 2]), "u": 2, "v": 1})])
    chances = oracle(model, later)[1][1:]
    assert found.probs == approx(chances)
    means = chances[:, :-1] @ model.emission["y"].mean[:-1] / chances[:, :-1].sum(axis=1)
    assert found["y"].mean[:, 0] == approx(means)


def test_time_in_states_is_the_integral_of_the_transition_matrix():
    law, held = random_case(3)[0].transition, {"u": [0.5, -1], "v": 1}
    expected = integrate.quad_vec(lambda t: law.probs(t, held), 0, 3.5, epsabs=1e-12)[0]
    assert law.time_in_states(3.5, held) == approx(expected, abs=1e-10)
    assert law.time_in_states(np.inf, held)[:, :, :-1] == approx(law.time_in_states(1e5, held)[:, :, :-1])
    assert np.isinf(law.time_in_states(np.inf, held)[:, :, -1]).all()


def test_simulated_deaths_have_their_exact_times_and_no_measurement():
    model = ut.HMM([1, 0], ut.Rates([[0, 0.5], [0, 0]], exact=1), {"y": ut.Gaussian([0, 0], 1)})
    drawn = model.sample(times=[0, 3, 60], draws=2000, rng=0)
    assert (np.isnan(drawn["y"]) == (drawn.states == 1)).all()
    deaths = drawn.index.times.reshape(-1, 3)[np.arange(2000), drawn.states.reshape(-1, 3).argmax(axis=1)]
    assert stats.kstest(deaths, stats.expon(scale=2).cdf).pvalue > 0.01


def test_survival_alone_gives_deaths_over_exposure_with_its_textbook_interval():
    rng = np.random.default_rng(0)
    lives = rng.exponential(4, 300)
    ends, died = np.minimum(lives, 5), lives < 5
    table = {"id": np.arange(300).repeat(2), "t": np.c_[0 * ends, ends].ravel(), "died": np.c_[0 * died, died].ravel()}
    moves = ut.Rates.of(allowed={"alive": "dead"}, exact="dead", event="died")
    fit = ut.HMM.learn(panel(table), transition=moves, emission={})
    expected = ends.sum() / died.sum() * np.exp(np.array([0, -1.96, 1.96]) / np.sqrt(died.sum()))
    assert np.array(fit.interval(lambda model: model.dwell_times()[0])) == approx(expected, rel=1e-2)


def test_a_fit_ends_where_a_plain_optimiser_does_even_from_rates_in_the_wrong_unit():
    chain = SEEN.replace(start=[0.5, 0.5, 0], transition=ut.Rates([[0, 0.3, 0], [0.2, 0, 0], [0, 0, 0]]))
    data = panel(simulated(chain, 40))

    def with_rates(a, b):
        return chain.replace(transition=ut.Rates([[0, a, 0], [b, 0, 0], [0, 0, 0]]))

    best = optimize.minimize(lambda x: -with_rates(*np.exp(x)).log_likelihood(data), [0, 0])
    for guess in (1e-7, 1, 1e7):
        assert with_rates(guess, guess).fit(data, fixed="start").log_likelihood == approx(-best.fun, abs=1e-6)


def test_dates_are_counted_in_a_unit_that_every_verb_and_the_file_keep(tmp_path):
    table = simulated(SEEN)
    dated = table.assign(t=pd.Timestamp("2020-01-01") + pd.to_timedelta(table.t * 365.25, "D"))
    moves = ut.Rates.of(observed="grade", exact="dead")
    plain, fit = (ut.HMM.learn(panel(each), transition=moves) for each in (table, dated))
    assert fit.log_likelihood == approx(plain.log_likelihood) and "rates per year" in fit.summary()
    fit.model.save(tmp_path / "model.json")
    model = ut.load(tmp_path / "model.json")
    assert model.transition.probs(timedelta(days=365.25)) == approx(plain.model.transition.probs(1), abs=1e-6)
    assert model.smooth(panel(dated), at=["2024-01-01"]).probs == approx(model.smooth(panel(table), at=4).probs)
    first = ut.Sequences({"t": ["2020-01-01"], "grade": ["ill"]}, time="t", step="1461d")
    expected, stream = model.transition.probs(4)[model.labels.index("ill")], model.stream()
    stream.update("ill", "2020-01-01")
    assert model.forecast(first, 1).probs[0] == approx(expected)
    assert stream.update(None, "2024-01-01").probs[0] == approx(expected)
    daily = ut.HMM.learn(panel(dated), transition=ut.Rates.of(observed="grade", exact="dead", unit="day"))
    assert daily.log_likelihood == approx(fit.log_likelihood - (table.grade == "dead").sum() * np.log(365.25))


@pytest.mark.parametrize("means", [[0, 3], [3, 0]])
def test_learn_puts_hidden_states_in_the_order_that_the_jumps_allow(means):
    emission = {"y": ut.Gaussian([*means, 0], 1), "died": ut.Categorical([[1, 0], [1, 0], [0, 1]])}
    truth = SEEN.replace(transition=ut.Rates(np.triu(GENERATOR), "dead"), emission=emission)
    moves = ut.Rates.of(allowed={"well": ["ill", "dead"], "ill": "dead"}, exact="dead", event="died")
    fit = ut.HMM.learn(data := panel(simulated(truth)), transition=moves, emission={"y": ut.Gaussian})
    assert fit.log_likelihood == approx(truth.fit(data).log_likelihood, abs=1e-4) and fit.free_parameters == 9
    assert fit.model.emission["y"].mean[:2] == approx(means, abs=0.3)


def test_learn_chooses_the_emission_and_the_number_of_states():
    truth = ut.HMM([0.5, 0.5], ut.Rates([[0, 0.2], [0.4, 0]]), {"n": ut.Poisson([9, 2])})
    fit = ut.HMM.learn(panel(simulated(truth, 60)), [1, 2], transition=ut.Rates)
    assert fit.model.emission.rate == approx([2, 9], rel=0.15)


def test_weights_and_partitions_give_the_fit_of_the_whole(tmp_path):
    table, moves = simulated(SEEN, 60), ut.Rates.of(observed="grade", exact="dead")
    twice = pd.concat([table, table[table.id < 20].assign(id=lambda part: part.id + 60)])
    weighted = ut.Sequences(table.assign(w=1 + (table.id < 20)), by="id", time="t", weight="w")
    for number, part in twice.groupby(twice.id // 40):
        part.to_parquet(tmp_path / f"{number}.parquet")
    expected = ut.HMM.learn(panel(twice), transition=moves)
    for data in (weighted, ut.Partitions(tmp_path, by="id", time="t")):
        fit = ut.HMM.learn(data, transition=moves, starts=2)
        assert fit.log_likelihood == approx(expected.log_likelihood, abs=1e-5)
        assert fit.model.transition.generator == approx(expected.model.transition.generator, abs=1e-3)


def test_pictures_name_the_unit_and_leave_out_states_that_are_never_left():
    model = SEEN.replace(transition=ut.Rates(GENERATOR, "dead", "year", inputs="x"))
    data = {"grade": ["well", "ill"], "x": [0, 1]}
    assert "per year" in model.plot("transitions", data).get_title(loc="left")
    assert len(model.plot("covariates", data).figure.axes) == 2
    plt.close("all")


def test_a_linear_generator_gives_the_logs_of_the_rates():
    law = ut.Rates(ut.Linear([[0, np.log(2)], [-np.inf, 0]], [np.log(3)], "x"))
    assert law.probs(0.1, {"x": 1}) == approx(linalg.expm([[-0.6, 0.6], [0, 0]]))


@pytest.mark.parametrize("target", ["start", "c", "y.mean", "y.sd"])
def test_covariates_elsewhere_combine_with_those_on_rates(target):
    truth = SEEN.replace(emission=SEEN.emission | {"y": ut.Gaussian([0, 2, 0], 1)})
    table, rng = simulated(truth, 60), np.random.default_rng(1)
    table = table.assign(x=rng.normal(size=len(table)), c=rng.choice(["a", "b"], len(table)))
    table["grade"] = table.grade.where((table.grade == "dead") | (rng.random(len(table)) < 0.7))
    options = {"transition": ut.Rates.of(observed="grade", exact="dead"), "emission": {"y": ut.Gaussian, "c": None}}
    plain, fit = (
        ut.HMM.learn(panel(table), covariates={"transition": "x"} | x, **options) for x in ({}, {target: "x"})
    )
    assert fit.converged and 0 < fit.log_likelihood - plain.log_likelihood < 8
    assert fit.model.log_likelihood(panel(table)) == approx(fit.log_likelihood)
    first = table[table.id == 0]
    stream = fit.model.stream()
    for row in first.to_dict("records"):
        stream.update({name: row[name] for name in ("grade", "y", "c", "x")}, row["t"])
    assert stream.log_likelihood == approx(fit.model.smooth(panel(first), at=[1, 9]).log_likelihood)


def test_a_covariate_moves_the_chances_of_misclassification():
    confusion = ut.Categorical([[0.9, 0.1, 0], [0.2, 0.8, 0], [0, 0, 1]], LABELS)
    truth = SEEN.replace(transition=ut.Rates(np.triu(GENERATOR), "dead"))
    noisy = simulated(truth.replace(emission={"grade": confusion}), 200)
    data = panel(noisy.assign(x=noisy.id % 2))
    mistakes = {"well": "ill", "ill": "well"}
    moves = ut.Rates.of(allowed={"well": LABELS, "ill": "dead"}, observed="grade", misclassified=mistakes, exact="dead")
    plain, fit = (ut.HMM.learn(data, transition=moves, covariates=x) for x in ((), {"grade": "x"}))
    assert fit.free_parameters == plain.free_parameters + 2 and 0 < fit.log_likelihood - plain.log_likelihood < 5


def test_a_mixture_of_rates_is_the_sum_over_its_groups():
    model, table = random_case(0)
    slower = model.replace(transition=model.transition.replace(generator=model.transition.generator / 3))
    mixture, data = ut.MixtureHMM([0.3, 0.7], [model, slower]), panel(table)
    parts = [share * np.exp(x.log_likelihood(data, per_sequence=True)) for share, x in [(0.3, model), (0.7, slower)]]
    first = parts[0] / sum(parts)
    assert mixture.fit(data, max_iter=0).log_likelihood == approx(np.log(sum(parts)).sum())
    assert mixture.membership(data)["group"].probs[:, 0] == approx(first)
    states = [each.smooth(data, at=0.9).probs.T for each in (model, slower)]
    assert approx(first * states[0] + (1 - first) * states[1]) == mixture.smooth(data, at=0.9).probs.T


def test_learn_finds_groups_that_move_at_different_rates():
    fast = SEEN.replace(transition=ut.Rates([[0, 2, 0.02], [1, 0, 0.05], [0, 0, 0]], "dead"))
    truth = ut.MixtureHMM([0.7, 0.3], [SEEN.replace(transition=ut.Rates(GENERATOR / 4, "dead")), fast])
    data = panel(simulated(truth).drop(columns="group"))
    fit = ut.HMM.learn(data, transition=ut.Rates.of(observed="grade", exact="dead"), groups=2, starts=5)
    assert fit.log_likelihood > truth.fit(data).log_likelihood - 0.01
    assert fit.model.shares == approx([0.7, 0.3], abs=0.1) and "group 1, rates per" in fit.summary()


def test_rates_that_the_visits_cannot_measure_are_said_to_be_so():
    grades = np.random.default_rng(0).permuted(np.tile(["well", "ill"], (30, 3)), axis=1)
    data = panel({"id": np.arange(30).repeat(6), "t": np.tile(np.arange(6), 30), "grade": grades.ravel()})
    fit = ut.HMM.learn(data, transition=ut.Rates.of(observed="grade"))
    assert "too far apart" in repr(fit) and "nan" not in fit.summary()


def test_a_state_that_sinks_below_the_floats_is_not_lost():
    model = ut.HMM([1, 0], ut.Rates([[0, 0.1], [0, 0]]), {"y": ut.Gaussian([0, 30], 1)})
    data = {"y": [0, 30, 30, 30, 0, 0, 0, 0, 0]}
    expected = stats.norm.logpdf(data["y"]).sum() - 0.8
    assert model.fit(data, max_iter=0).log_likelihood == approx(expected)


def test_an_impossible_visit_is_named_with_its_cause():
    grades = ["well", "ill", "ill", None, "well", "ill", "well"]
    data = panel({"id": list("aabbbcc"), "t": [0, 1, 0, 1, 2.5, 0, 1], "grade": grades})
    model = SEEN.replace(transition=ut.Rates(np.triu(GENERATOR), "dead"))
    message = r"sequence 'b', row 2 \(time 2.5\).*state 'well'.* from 'ill' or 'dead' on the row before.*1 more.*'c'"
    moves = ut.Rates.of(observed="grade", allowed={"well": "ill", "ill": "dead"})
    for verb in (model.fit, model.smooth, model.filter, model.decode, lambda x: ut.HMM.learn(x, transition=moves)):
        with pytest.raises(ut.ImpossibleEvidence, match=message):
            verb(data)


VISITS = panel({"id": [1, 1, 2, 2], "t": [0, 1, 3, 5], "grade": ["well", "dead", "well", "ill"], "y": [1.0, 2, 3, 4]})
MEASURED = SEEN.replace(emission={"y": ut.Gaussian([0, 1, 2], 1)})


def learned(**options):
    return ut.HMM.learn(VISITS, transition=ut.Rates.of(**options))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: SEEN.replace(transition=ut.Rates(GENERATOR, "ill")), "must never be left"),
        (lambda: SEEN.replace(transition=ut.Rates(GENERATOR, "died")), "exact names the state 'died'"),
        (lambda: ut.Rates(GENERATOR, unit="years"), "unit must be one of"),
        (lambda: ut.Rates(GENERATOR, inputs="x[t-2]"), "opens an interval"),
        (lambda: ut.Rates(GENERATOR, coefficients=GENERATOR, inputs="x"), "coefficients must have shape"),
        (lambda: ut.Rates(GENERATOR, inputs="x").probs(1), "depend on 'x'"),
        (lambda: MEASURED.smooth(VISITS), "No column can show"),
        (lambda: MEASURED.smooth(VISITS, known="grade"), "sequence 1, row 1.*nothing is measured"),
        (lambda: SEEN.smooth(VISITS, at=[1, 2]), "before sequence 2, row 0"),
        (lambda: SEEN.smooth(VISITS, at=["2020-01-01"]), "like the data's times"),
        (lambda: SEEN.smooth(VISITS, at=[4], joint=True), "cannot be combined"),
        (lambda: ut.HMM([1], [[1]], ut.Poisson([1])).smooth([1], at=[0]), "continuous time"),
        (lambda: SEEN.fit(VISITS, start="stationary"), "stationary"),
        (lambda: SEEN.fit({"grade": ["well"]}), "No sequence has a second row"),
        (lambda: learned(observed="stage"), "no column 'stage'"),
        (lambda: learned(observed="grade", allowed={"well": "ill"}), "sequence 1, row 1.*'dead'"),
        (lambda: learned(observed="grade", allowed=[("well", "ill")]), "must be a dict"),
        (lambda: learned(observed="grade", exact="dead", misclassified={"ill": "dead"}), "cannot be misclassified"),
        (lambda: learned(allowed={"well": "dead"}, exact="dead", event="grade"), "one label for all other"),
        (lambda: learned(misclassified={0: 1}), "observed="),
        (lambda: learned(), "Give states="),
        (lambda: ut.HMM.learn(VISITS, transition=ut.Rates, known="grade", emission={}), "observed='grade'"),
        (lambda: learned(jumps=1), "no option 'jumps'"),
    ],
)
def test_refusals(action, message):
    with pytest.raises(ut.UndertowError, match=message):
        action()


def study(name):
    if not STUDIES.exists():
        pytest.skip("needs the shared data")
    cases = json.loads((STUDIES / "references.json").read_text())[name]["cases"]
    return pd.read_csv(STUDIES / f"{name}.csv"), {case["name"]: case for case in cases}


@pytest.mark.parametrize("name", ["panel", "exact_death", "misclassified", "misclassified_first_known"])
def test_heart_transplants_as_in_msm(name):
    table, cases = study("cav")
    expected, known = cases[name]["reproduced"], "sure" if name.endswith("known") else None
    options = {"allowed": np.array(expected["generator"]) > 0, "exact": [] if name == "panel" else [4]}
    if "confusion" in expected:
        options["misclassified"] = {1: 2, 2: [1, 3], 3: 2}
    if known:
        first = ~table.patient.duplicated()
        table = table.assign(sure=table.state.where(first), state=table.state.mask(first))
    data = ut.Sequences(table, by="patient", time="years")
    fit = ut.HMM.learn(data, transition=ut.Rates.of(observed="state", **options), known=known)
    assert fit.converged and -2 * fit.log_likelihood == approx(expected["minus2loglik"], abs=1e-5)
    assert fit.model.transition.generator == approx(np.array(expected["generator"]), abs=1e-5)
    assert fit.model.emission["state"].probs == approx(np.array(expected.get("confusion", np.eye(4))), abs=1e-5)
    if ends := cases[name]["published"].get("q12_95"):
        assert fit.interval(lambda model: model.transition.generator[0, 1])[1:] == approx(ends, abs=1e-3)
        assert "0.128 (0.111 to 0.147)" in fit.summary()


def test_lung_function_as_in_msm():
    table, cases = study("fev")
    expected = cases["gaussian_hidden"]["reproduced"]
    table["first"] = np.where(table.patient.duplicated(), None, "well")
    fit = ut.HMM.learn(
        ut.Sequences(table, by="patient", time="days"),
        transition=ut.Rates.of(allowed={"well": ["ill", "dead"], "ill": "dead"}, exact="dead", event="dead"),
        emission={"fev": ut.Regression.of(inputs="acute")},
        known="first",
        tied="coefficients",
    )
    law = fit.model.emission["fev"]
    assert fit.converged and -2 * fit.log_likelihood == approx(expected["minus2loglik"], abs=1e-5)
    assert fit.model.transition.generator == approx(np.array(expected["generator"]), rel=1e-4)
    found = [*law.intercept[:2], *law.sd[:2], law.coefficients[0, 0]]
    assert found == approx([*expected["mean"], *expected["sd"], expected["acute_effect"]], rel=1e-4)


def test_arthritis_with_covariates_as_in_msm():
    table, cases = study("psor")
    expected, data = cases["covariates"]["reproduced"], ut.Sequences(table.dropna(), by="patient", time="time")
    fit = ut.HMM.learn(
        data,
        transition=ut.Rates.of(observed="state", allowed={1: 2, 2: 3, 3: 4}),
        covariates=["hieffusn", "ollwsdrt"],
        tied={"hieffusn": True, "ollwsdrt": np.diag([1, 1, 2], 1)},
    )
    later = fit.model.log_likelihood(data, per_row=True)[data.index.ages() > 0]  # msm takes each first state as given
    assert fit.converged and -2 * later.sum() == approx(expected["minus2loglik"], abs=1e-5)
    assert fit.model.transition.generator == approx(np.array(expected["generator"]), abs=1e-5)
    ratios = fit.model.transition.hazard_ratios.diagonal(1)
    assert np.log(ratios) == approx(np.array([expected["hieffusn"], expected["ollwsdrt"]]), abs=1e-4)
    assert "1.65 (1.15 to 2.36)" in fit.summary()


@pytest.mark.parametrize("seed", range(3))
def test_all_the_best_paths_add_up_to_the_likelihood(seed):
    model, table = random_case(seed)
    for _, part in table.groupby("id"):
        paths = model.decode(data := panel(part[:4]), best=625)
        assert np.log(sum(np.exp(path.log_probability) for path in paths)) == approx(model.log_likelihood(data))
