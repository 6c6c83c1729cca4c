"""Random networks, and their answers by listing every joint state of the unrolled network."""

import itertools
import re

import numpy as np
from scipy import stats

import undertow as ut


def variable(parent, t, dbn):
    """The unrolled name of a parent of a node on row t, or None if it does not exist yet."""
    match = re.fullmatch(r"(.*)\[t-(\d+)\]", parent)
    name, lag = (match[1], int(match[2])) if match else (parent, 0)
    if dbn.nodes[name].static:
        return name, 0
    return (name, t - lag) if t >= lag else None


def family(dbn, name, t):
    """The distribution and the unrolled parents of a node on row t, as the documentation defines them."""
    node = dbn.nodes[name]
    parents = [variable(parent, t, dbn) for parent in node.parents]
    if None not in parents and not (t == 0 and node.initials):
        return node.distribution, parents
    row = min(t, len(node.initials) - 1)
    names = node.initial_parents if row == 0 and node.initial_parents is not None else node.parents
    return node.initials[row], [variable(p, t, dbn) for p in names if variable(p, row, dbn)]


def log_density(law, value):
    if isinstance(law, ut.Gaussian):
        return stats.norm.logpdf(value, law.mean, law.sd)
    if isinstance(law, ut.Poisson):
        return stats.poisson.logpmf(value, law.rate)
    out, seen = np.zeros(law.shape), ~np.isnan(value)
    for at in np.ndindex(law.shape):
        cov = law.cov[at] if law.cov[at].ndim == 2 else np.diag(law.cov[at])
        out[at] = stats.multivariate_normal.logpdf(value[seen], law.mean[at][seen], cov[np.ix_(seen, seen)])
    return out


class Enumeration:
    """The log joint table of every discrete variable on `steps` rows, with the data's first `upto` rows."""

    def __init__(self, dbn, data, steps, upto=None):
        self.dbn, self.steps = dbn, steps
        self.discrete = [n for n, node in dbn.nodes.items() if isinstance(node.distribution, ut.Categorical)]
        self.axes = [(n, t) for n in self.discrete for t in range(1 if dbn.nodes[n].static else steps)]
        self.log = np.zeros([len(dbn.nodes[n].distribution.labels) for n, _ in self.axes])
        with np.errstate(divide="ignore"):
            for (name, node), t in itertools.product(dbn.nodes.items(), range(steps)):
                law, parents = family(dbn, name, t)
                own = variable(name, t, dbn)
                if name in self.discrete and own[1] == t:
                    self.add(np.log(law.probs), [*parents, own])
                value = data[name][t] if name in data and t < (steps if upto is None else upto) else None
                if value is None or (not isinstance(value, str) and np.isnan(value).all()):
                    continue
                if name not in self.discrete:
                    self.add(log_density(law, value), parents)
                else:
                    hard = [label == value for label in node.distribution.labels] if np.ndim(value) == 0 else value
                    self.add(np.log(np.array(hard, float)), [own])
        top = self.log.max()
        self.possible = top > -np.inf
        weights = np.exp(self.log - top) if self.possible else np.ones_like(self.log)
        self.log_likelihood = top + np.log(weights.sum())
        self.probs = weights / weights.sum()

    def add(self, table, axes):
        places = [self.axes.index(axis) for axis in axes]
        shape = [self.log.shape[at] if at in places else 1 for at in range(len(self.axes))]
        self.log = self.log + np.transpose(table, np.argsort(places)).reshape(shape)

    def joint(self, axes):
        return np.einsum(self.probs, range(len(self.axes)), [self.axes.index(axis) for axis in axes])

    def marginal(self, name, t):
        return self.joint([variable(name, t, self.dbn)])


def random_table(rng, shape, zeros=0.0):
    table = rng.gamma(1.0, size=shape) * (rng.random(shape) >= zeros)
    table[..., 0] += table.sum(axis=-1) == 0
    return table / table.sum(axis=-1, keepdims=True)


def random_continuous(rng, kind, shape):
    if kind == 0:
        return ut.Gaussian(rng.normal(size=shape), rng.uniform(0.5, 2, shape))
    if kind == 1:
        return ut.Poisson(rng.uniform(0.5, 6, shape))
    root = rng.normal(size=(*shape, 3, 3))
    cov = root @ root.swapaxes(-1, -2) + np.eye(3) if kind == 2 else rng.uniform(0.5, 2, (*shape, 3))
    return ut.MultivariateGaussian(rng.normal(size=(*shape, 3)), cov)


def random_network(rng, count=None, most_states=3):
    """Any mix of arcs, lags up to 3, static nodes, first-slice tables and arcs, zeros and continuous children."""
    names = [f"n{i}{i}" for i in range(count or rng.integers(1, 5))]
    sizes = {name: int(rng.choice([1, *range(2, most_states + 1)] + [2] * 5)) for name in names}
    static = set(names[: rng.choice([0, 0, 0, 1, 2])])
    zeros, longest = rng.choice([0, 0, 0.25]), rng.choice([1, 1, 1, 2, 3])
    nodes = {}
    for position, name in enumerate([*names, *["yy", "zz"][: rng.integers(3)]]):
        earlier = [other for other in names[:position] if name not in static or other in static]
        parents = [(other, 0) for other in earlier if rng.random() < 0.45]
        if name not in static:
            lagged = itertools.product(sorted(set(names) - static), range(1, longest + 1))
            parents += [(o, lag) for o, lag in lagged if rng.random() < (0.6 if o == name else 0.25) / lag]
        parents = [parents[at] for at in rng.permutation(len(parents))][:4]
        kind = rng.integers(4)
        labels = [None, ["a", "b", "c", "d", "e"], [7, -2, 40, 3, 0]][rng.integers(3)]

        def law(axes, name=name, kind=kind, labels=labels):
            shape = tuple(sizes[other] for other, _ in axes)
            if name not in sizes:
                return random_continuous(rng, kind, shape)
            return ut.Categorical(random_table(rng, (*shape, sizes[name]), zeros), labels and labels[: sizes[name]])

        early = max([lag for _, lag in parents] + [name not in static and rng.random() < 0.2])
        rows = [[p for p in parents if p[1] <= row] for row in range(rng.integers(1, early + 1) if early else 0)]
        first = None
        if rows and rng.random() < 0.3:
            rows[0] = [(other, 0) for other in earlier if rng.random() < 0.5]
            first = [other for other, _ in rows[0]]
        spelt = [f"{other}[t-{lag}]" if lag else other for other, lag in parents]
        nodes[name] = ut.Node(law(parents), spelt, [law(axes) for axes in rows], name in static, initial_parents=first)
    return ut.DBN({name: nodes[name] for name in rng.permutation(list(nodes)).tolist()})


def steps_that_fit(dbn, states=40_000):
    sizes = [len(getattr(node.distribution, "labels", [0])) for node in dbn.nodes.values()]
    return int(np.clip(np.log(states) / np.log(max(np.prod(sizes), 2)), 2, 6))


def random_data(rng, dbn, steps):
    """A simulation in which each node is hidden, complete, gappy or seen through soft evidence."""
    drawn, data = dbn.sample(steps, rng=rng), {}
    for position, (name, node) in enumerate(dbn.nodes.items()):
        how = rng.choice(["hidden", "complete", "gappy", "soft"], p=[0.35, 0.3, 0.25, 0.1])
        discrete = isinstance(node.distribution, ut.Categorical)
        if how == "hidden" and (data or position < len(dbn.nodes) - 1):
            continue
        gaps = rng.random(drawn[name].shape) < (0.3 if how != "complete" else 0)
        if how == "soft" and discrete and len(node.distribution.labels) > 1:
            data[name] = np.where(gaps[:, None], np.nan, rng.gamma(1.0, 2.0, (steps, len(node.distribution.labels))))
        elif discrete:
            gaps[0] = gaps.all() if node.static else gaps[0]
            data[name] = [None if gap else value for gap, value in zip(gaps, drawn[name].tolist(), strict=True)]
        else:
            data[name] = np.where(gaps, np.nan, drawn[name])
    return data
