import runpy
from pathlib import Path

import pytest


def test_the_worked_example(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib").use("agg")
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "latent_force.py"))
    names["plt"].close("all")
    truth = names["sample"].force(names["fine"])
    assert ((names["low"] < truth) & (truth < names["high"])).mean() > 0.85
    assert sorted(path.name for path in tmp_path.iterdir()) == ["force.png", "layers.png"]
