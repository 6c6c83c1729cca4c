"""The command line gives the same table whether it holds the data whole or works through them in parts."""

import numpy as np
import pandas as pd
import pytest

import undertow as ut
from undertow.cli import inputs, main
from undertow.cli.commands import states
from undertow.tables import export, read

RNG = np.random.default_rng(0)


def table(*shape):
    return ut.Categorical(RNG.dirichlet(np.ones(2), shape))


MODELS = {
    "hmm": ut.HMM([1, 0], [[0.99, 0.01], [0, 1]], {"y": ut.Gaussian([0, 0.3], [1, 1.1])}),
    "dbn": ut.DBN(
        {
            "seen": ut.Node(table(2), ["seen[t-1]"], table()),
            "x": ut.Node(table(2, 2), ["x[t-1]", "seen[t-2]"], table()),
            "y": ut.Node(ut.Regression([0, 1], [[0.3], [0.1]], [1, 1], lags=1), ["x"]),
        }
    ),
    "kalman": ut.local_trend().replace(columns=["y"]),
}
LENGTHS = [30, 5, 200, 1, 40, 17, 60]
FRAME = pd.DataFrame(
    {
        "id": np.repeat(["007", "1", "2", "3", "4", "5", "é"], LENGTHS),
        "t": pd.Timestamp("2024-01-01") + pd.to_timedelta(12 * np.concatenate([*map(np.arange, LENGTHS)]), "h"),
        "y": np.where(RNG.random(sum(LENGTHS)) < 0.1, np.nan, RNG.normal(size=sum(LENGTHS))),
        "seen": RNG.integers(2, size=sum(LENGTHS)),
    }
)


@pytest.fixture
def shrink(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def shrink():
        for module, name, value in [
            (read, "_GROWTH", 1e15),
            (read, "_BLOCK_BYTES", 1000),
            (read, "_BATCH_CELLS", 400),
            (export, "_HELD_BYTES", 2000),
            (inputs, "PART_ROWS", 33),
            (states, "PART_ROWS", 33),
        ]:
            monkeypatch.setattr(module, name, value)

    return shrink


@pytest.mark.parametrize(
    ("verb", "model", "source", "target"),
    [
        ("filter", "hmm", "csv", "csv"),
        ("filter", "dbn", "parquet", "parquet"),
        ("filter", "kalman", "jsonl", "csv"),
        ("smooth", "kalman", "csv", "parquet"),
        ("decode", "dbn", "parquet", "csv"),
        ("score", "hmm", "csv", "csv"),
    ],
)
def test_parts_give_the_same_table(verb, model, source, target, shrink):
    MODELS[model].save("model.json")
    shuffled = FRAME.sample(frac=1, random_state=0)
    shuffled.to_csv("in.csv", index=False, sep=";", decimal=",", encoding="cp1252", lineterminator="\r\n")
    shuffled.to_json("in.jsonl", orient="records", lines=True, date_format="iso")
    FRAME.to_parquet("in.parquet")
    line = f"{verb} model.json in.{source} --by id --time t -o"
    assert main(f"{line} whole.{target}".split()) == 0
    shrink()
    assert main(f"{line} parts.{target}".split()) == 0
    read = getattr(pd, f"read_{target}")
    pd.testing.assert_frame_equal(read(f"parts.{target}"), read(f"whole.{target}"), rtol=1e-9)


@pytest.mark.parametrize("options", ["--states 1 --columns y", "--model model.json --max-iter 3"])
def test_fitting_in_batches(options, shrink):
    MODELS["hmm"].save("model.json")
    FRAME.to_csv("in.csv", index=False)
    assert main(f"fit in.csv --by id --time t {options} -o whole.json".split()) == 0
    shrink()
    assert main(f"fit in.csv --by id --time t {options} -o parts.json".split()) == 0
    whole, parts = (ut.load(f"{name}.json").log_likelihood(FRAME) for name in ("whole", "parts"))
    assert parts == pytest.approx(whole, rel=1e-9)


def test_a_late_fault_names_its_row_and_writes_nothing(shrink, capsys):
    ut.HMM([1, 0], np.eye(2), ut.Categorical(np.eye(2))).save("model.json")
    pd.DataFrame({"y": np.arange(100) // 80}).to_csv("in.csv", index=False)
    shrink()
    assert main(["filter", "model.json", "in.csv"]) == 1
    out, err = capsys.readouterr()
    assert "row 80" in err
    assert not out
