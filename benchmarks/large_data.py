"""Peak memory, growth of time, and the cost of a cluster: the figures in docs/large-data.md.

    python -m benchmarks.large_data memory|commands|growth|cluster [REGEX]

Run it twice after an edit: compiling takes memory too. Needs Linux.
"""

import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import undertow as ut
from undertow.compiled.threads import thread_count

LONG, STATES = 20_000_000, 16


def hmm():
    chain = 0.9 * np.eye(STATES) + 0.1 / STATES
    return ut.HMM(np.full(STATES, 1 / STATES), chain, {"y": ut.Gaussian(np.arange(STATES), np.ones(STATES))})


PARENTS = {"a": ["a[t-1]"], "b": ["b[t-1]", "a"], "y": ["a", "b"]}


def dbn():
    chain, flat = 0.9 * np.eye(4) + 0.025, np.full((4, 4), 0.25)
    return ut.DBN(
        {
            "a": ut.Node(ut.Categorical(chain), PARENTS["a"], ut.Categorical(flat[0])),
            "b": ut.Node(ut.Categorical(chain[:, None].repeat(4, 1)), PARENTS["b"], ut.Categorical(flat)),
            "y": ut.Node(ut.Gaussian(np.arange(STATES).reshape(4, 4), np.ones((4, 4))), PARENTS["y"]),
        }
    )


def kalman():
    return ut.LinearGaussian(np.linspace(0.1, 0.95, STATES), 1, np.ones((1, STATES)), 1, columns=["y"])


MODELS = {"HMM": hmm, "DBN": dbn, "LinearGaussian": kalman}
LEARN = {
    "HMM": lambda data, **options: ut.HMM.learn(data, STATES, **options),
    "DBN": lambda data, **options: ut.DBN.learn(data, PARENTS, hidden={"a": 4, "b": 4}, **options),
    "LinearGaussian": lambda data, **options: ut.LinearGaussian.learn(data, STATES, **options),
}


def series(rows):
    """Noise about a level that jumps every ten rows, made in place."""
    rng = np.random.default_rng(0)
    y = rng.standard_normal(rows)
    y.reshape(-1, 10)[:] += rng.integers(STATES, size=(rows // 10, 1))
    return y


def panel(rows, length):
    ids, times = np.divmod(np.arange(rows), length)
    return {"id": ids, "t": times, "y": series(rows)}


def job(family, verb):
    model, data = MODELS[family](), {"y": series(LONG)}
    if verb == "stream":
        stream = model.stream(lag=5)
        for value in data["y"][:200_000]:
            stream.update({"y": value})
    elif verb == "score":
        model.log_likelihood(data)
    elif verb == "fit":
        model.fit(data, max_iter=2)
    else:  # even with no steps, a LinearGaussian takes an E-step over all rows from each start
        LEARN[family](data, max_iter=0 if family == "LinearGaussian" else 2)


def measure(name, *arguments, **environment):
    """Run Python in a process of its own."""
    if not re.search(ONLY, name):
        return
    # The process reports for itself: the system's own count would start from the size of this one.
    report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
    code, start = report + arguments[0], time.perf_counter()
    command = [sys.executable, "-c", code, *arguments[1:]]
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True)
    peak = int(re.search(r"VmHWM:\s*(\d+)", done.stdout)[1]) * 1024
    print(f"{name:50}{peak / 1e6:8,.0f} MB{time.perf_counter() - start:8.1f} s", flush=True)


def memory():
    for family in MODELS:
        for verb in ("score", "stream", "fit", "learn"):
            measure(f"{family} {verb}", f"from benchmarks.large_data import job; job({family!r}, {verb!r})")


def commands():
    import duckdb

    program = "import sys, undertow.cli; sys.exit(undertow.cli.main())"
    with tempfile.TemporaryDirectory() as folder:
        long, shuffled, out = (f"{folder}/{name}" for name in ("long.parquet", "panel.csv", "out.parquet"))
        duckdb.execute("SET enable_progress_bar = false")
        duckdb.register("rows", panel(LONG, 1000))
        duckdb.execute(f"COPY (SELECT y FROM rows) TO '{long}'; COPY (FROM rows ORDER BY t) TO '{shuffled}'")
        duckdb.unregister("rows")
        print(f"The panel takes {Path(shuffled).stat().st_size / 1e6:,.0f} MB, and has its sequences interleaved.")
        for family, model in MODELS.items():
            model().save(file := f"{folder}/{family}.json")
            measure(f"{family} filter, one sequence", program, "filter", file, long, "-o", out, UNDERTOW_MEMORY_GB="1")
        for verb in ("score", "filter", "smooth", "decode", "fit"):
            line = [*["--model"] * (verb == "fit"), f"{folder}/HMM.json", shuffled, "--by", "id", "--time", "t"]
            line = [verb, *line, *(["--max-iter", "2"] if verb == "fit" else ["-o", out])]
            measure(f"HMM {verb}, panel", program, *line, UNDERTOW_MEMORY_GB="1")


def seconds(call, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def growth():
    def plain(family, verb, count, length):
        data = ut.Sequences(panel(count * length, length), by="id", time="t")
        return partial(getattr(MODELS[family](), verb), data, **{"max_iter": 3} if verb == "fit" else {})

    def forced(family, verb, count, length):
        model = ut.LatentForce(ut.so(3), [[0.1, 0, 0.3], [0.5, 0.2, -0.3]], ut.Matern(2.0), 0.05)
        rng, times = np.random.default_rng(0), 0.2 * np.arange(length)
        values = model.sample(times=times, start=rng.standard_normal((count, 3)), rng=0)["observation"].copy()
        values[rng.random(len(values)) < 0.1 * ("gaps" in family)] = np.nan
        data = ut.Sequences(list(values.reshape(count, length, 3)), time=[times] * count)
        return partial(getattr(model, verb), data, **{"max_iter": 3} if verb == "fit" else {})

    cases = [(plain, family, verb, 200, 1000) for family in ("HMM", "DBN") for verb in ("smooth", "fit")]
    cases += [(plain, "LinearGaussian", verb, 20, 1000) for verb in ("smooth", "fit")]
    cases += [(forced, "LatentForce", verb, count, 100) for verb, count in (("smooth", 3), ("smooth", 100), ("fit", 3))]
    cases += [(forced, "LatentForce with gaps", "smooth", count, 100) for count in (3, 30, 300)]
    for make, family, verb, count, length in cases:
        shapes = {} if "gaps" in family else {"rows": [(1, k * count * length) for k in (1, 10)]}
        shapes["sequences"] = [(k * count, length) for k in (1, 10)]
        for what, sizes in shapes.items():
            if re.search(ONLY, name := f"{family} {verb}, 10 times the {what} of {count}×{length}"):
                small, large = (seconds(make(family, verb, *size)) for size in sizes)
                print(f"{name:65}{small:8.3f} s{large:8.3f} s{large / small:6.1f} times", flush=True)


def cluster():
    import dask.dataframe as dd
    import pandas as pd
    import psutil
    from distributed import Client, LocalCluster

    def traffic():
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent

    def each_pass(model, data):
        """Seconds and bytes: the difference between a long fit and a short one, which leaves out the setting up."""
        found = []
        for passes in (2, 2, 22):
            start, sent = time.perf_counter(), traffic()
            fit = model.fit(data, max_iter=passes, tol=0)
            found.append(np.array([fit.iterations, time.perf_counter() - start, traffic() - sent]))
        change = found[2] - found[1]
        return *(change[1:] / change[0]), found[1][2] - found[1][0] * change[2] / change[0]

    thread_count()  # this process keeps all its threads
    os.environ["UNDERTOW_THREADS"] = "1"  # and each worker gets one
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None, "silence_logs": logging.ERROR}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as local, Client(local) as client:
        for family, rows in [*((family, 8000) for family in MODELS), ("HMM", 4_000_000)]:
            if not re.search(ONLY, name := f"{family}, {rows:,} rows in 8 partitions"):
                continue
            frame, model = pd.DataFrame(panel(rows, 500)), MODELS[family]()
            with tempfile.TemporaryDirectory() as folder:
                dd.from_pandas(frame, npartitions=8).to_parquet(folder, compute_kwargs={"scheduler": "sync"})
                there, sent, once = each_pass(model, ut.Partitions(folder, by="id", time="t", client=client))
            here = each_pass(model, ut.Sequences(frame, by="id", time="t"))[0]
            print(f"{name:45}{1e3 * here:7.1f} ms here{1e3 * there:7.1f} ms on the cluster", end="")
            print(f"{sent / 1e3:7.0f} kB a pass{once / 1e3:8,.0f} kB a fit", flush=True)


if __name__ == "__main__":
    ONLY = (*sys.argv[2:], "")[0]
    {each.__name__: each for each in (memory, commands, growth, cluster)}[sys.argv[1]]()
