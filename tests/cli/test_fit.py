from pathlib import Path

import numpy as np
import pytest

import undertow as ut
from undertow.cli import main

WEATHER = str(Path(__file__).parents[2] / "examples/seattle-weather.csv")
DAILY = [WEATHER, "--time", "date"]


def test_fit_says_what_it_chose_and_its_model_serves_the_same_file(tmp_path, capsys):
    path = str(tmp_path / "model.json")
    assert main(["fit", *DAILY, "--states", "2", "-o", path]) == 0
    said = capsys.readouterr().out
    assert "precipitation: Gamma, with a mass at zero\ntemp_max, temp_min, wind: MultivariateGaussian" in said
    score = ut.load(path).log_likelihood(ut.read_table(WEATHER, time="date"))
    assert f"log-likelihood {score:.4f}" in said and "Converged" in said


def test_a_range_one_column_and_then_a_model_file(tmp_path, capsys):
    path = str(tmp_path / "model.json")
    options = ["--states", "1-2", "--columns", "wind", "--emission", "gamma", "-o", path]
    assert main(["fit", *DAILY, *options]) == 0
    before = ut.load(path)
    assert "wind: Gamma" in capsys.readouterr().out and len(before.start) == 2
    better = str(tmp_path / "better.json")
    assert main(["fit", *DAILY, "--model", path, "--fixed", "mean", "--tied", "sd", "-o", better]) == 0
    after = ut.load(better).emission["wind"]
    assert after.mean == pytest.approx(before.emission["wind"].mean) and after.sd[0] == after.sd[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "Give --states"),
        (["--states", "3-2"], "range such as"),
        (["--states", "2", "--emission", "wind=weibull"], "--emission takes"),
        (["--states", "2", "--emission", "wind=poisson"], "whole number"),
        (["--states", "2", "--fixed", "mean"], "--fixed does not apply"),
        (["--states", "2", "--model", WEATHER.replace("weather.csv", "dbn.json")], "--states does not apply"),
    ],
)
def test_bad_options(options, message, capsys):
    assert main(["fit", *DAILY, *options]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "family"), [(["linear-gaussian", "--states", "2"], "LinearGaussian"), (["latent-force"], "LatentForce")]
)
def test_the_continuous_families_are_learned_from_a_file_alone(tmp_path, options, family):
    angles = np.arange(60) / 5 + np.sin(np.arange(60) / 10)
    track = np.c_[np.cos(angles), np.sin(angles)] + 0.03 * np.random.default_rng(0).normal(size=(60, 2))
    np.savetxt(tmp_path / "track.csv", track, delimiter=",", header="x,y", comments="")
    assert main(["fit", str(tmp_path / "track.csv"), "--family", *options, "-o", str(tmp_path / "model.json")]) == 0
    model = ut.load(tmp_path / "model.json")
    assert type(model).__name__ == family
    assert model.log_likelihood(track) > 0


def test_rates_between_dates_and_then_states_at_other_dates(tmp_path, capsys):
    path, moves = str(tmp_path / "model.json"), "Rates(observed=weather, unit=week, misclassified={fog: sun})"
    assert main(["fit", *DAILY, "--transition", moves, "--max-iter", "3", "-o", path]) == 0
    assert "rates per week" in capsys.readouterr().out
    assert main(["smooth", path, *DAILY, "--at", "2012-01-01", "2012-01-01 12:00"]) == 0
    first, noon = (line.split(",")[1] for line in capsys.readouterr().out.splitlines()[1:])
    assert float(first) == pytest.approx(1) and 0 < float(noon) < 1
    assert main(["fit", *DAILY, "--transition", "Poisson"]) == 1
    assert "Rates" in capsys.readouterr().err
