"""The figures of docs/dbn-approximate.md: `python -m benchmarks.approximate`."""

import time

import numpy as np

import undertow as ut

STEPS = 1000
CLUSTERS = {"automatic": None, "4 states": 4, "single nodes": 1, "factored frontier": "factored"}


def chains(count, pull, seed=0):
    """Binary chains in a line. Each copies its own last state, or with probability `pull` a neighbour's.

    One time in ten it follows a random table instead, and its sensor is wrong one time in five.
    """
    rng, moves = np.random.default_rng(seed), []
    for chain in range(count):
        parents = list(range(max(chain - 1, 0), min(chain + 2, count)))
        copies = np.eye(2)[np.indices((2,) * len(parents))]
        shares = [1 - pull if parent == chain else pull / (len(parents) - 1) for parent in parents]
        moves.append(0.9 * np.tensordot(shares, copies, 1) + 0.1 * rng.dirichlet([1, 1], copies.shape[1:-1]))
    sensors = [ut.Categorical([[0.8, 0.2], [0.2, 0.8]])] * count
    dbn = ut.coupled_hmm(np.full((count, 2), 0.5), moves, sensors)
    drawn = dbn.sample(STEPS, rng=rng)
    return dbn, {f"y{chain}": drawn[f"y{chain}"] for chain in range(count)}


def errors(found, exact):
    return np.array([found[name].probs[:, 0] - exact[name].probs[:, 0] for name in exact if name[0] == "x"])


def seconds(job, *arguments, **options):
    start = time.perf_counter()
    job(*arguments, **options)
    return time.perf_counter() - start


def cluster_errors():
    yield "chains", "pull", "clusters", "filter: mean, worst", "smooth: mean, worst", "log-likelihood a row"
    for count, pull in ((8, 0.5), (12, 0.1), (12, 0.5)):
        dbn, data = chains(count, pull)
        exact = dbn.filter(data), dbn.smooth(data)
        for label, clusters in CLUSTERS.items():
            found = [verb(data, method="boyen_koller", clusters=clusters) for verb in (dbn.filter, dbn.smooth)]
            gaps = [np.abs(errors(*pair)) for pair in zip(found, exact, strict=True)]
            shift = (found[0].log_likelihood - exact[0].log_likelihood) / STEPS
            yield count, pull, label, *(f"{gap.mean():.4f}, {gap.max():.2f}" for gap in gaps), f"{shift:+.4f}"


def fifty_chains():
    yield "clusters", "first call, with planning", "later calls"
    dbn, data = chains(50, 0.5)
    for label, clusters in CLUSTERS.items():
        first, *later = (seconds(dbn.smooth, data, method="boyen_koller", clusters=clusters) for _ in range(4))
        yield label, f"{first:.2f} s", f"{1e3 * min(later):.0f} ms"


def particle_errors():
    yield ("particles", "RMS error", "times √particles", "log-likelihood error: mean, sd", "effective share", "time")
    dbn, data = chains(8, 0.5)
    exact = dbn.filter(data)
    for count in (100, 1000, 10_000):
        options = {"method": "particle", "particles": count, "rng": 0}
        runs = dbn.filter([data] * 10, **options).split()
        error = np.sqrt(np.mean([errors(run, exact) ** 2 for run in runs]))
        shifts = np.array([run.log_likelihood - exact.log_likelihood for run in runs])
        share = np.mean([run.diagnostics["effective_sample_size"] for run in runs]) / count
        yield (
            *(f"{count:,}", f"{error:.4f}", f"{error * count**0.5:.2f}"),
            *(f"{shifts.mean():+.2f}, {shifts.std(ddof=1):.2f}", f"{share:.2f}"),
            f"{1e3 * seconds(dbn.filter, data, **options):.0f} ms",
        )


if __name__ == "__main__":
    for table in (cluster_errors, fifty_chains, particle_errors):
        header, *rows = table()
        for row in (header, ["---"] * len(header), *rows):
            print("|", " | ".join(map(str, row)), "|")
        print()
