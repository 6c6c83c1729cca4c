"""Seeded dynamic networks."""

import numpy as np

import undertow as ut


def table(rng, *shape):
    return rng.dirichlet(np.ones(shape[-1]), shape[:-1])


def chain(rng, name, parents, states):
    """A node that tends to keep its state."""
    stay = np.eye(states).reshape([states if parent == name else 1 for parent in parents] + [states])
    probs = 0.6 * stay + 0.4 * table(rng, *[states] * (len(parents) + 1))
    return ut.Node(ut.Categorical(probs), [f"{p}[t-1]" for p in parents], ut.Categorical(table(rng, states)))


def umbrella():
    rain = ut.Node(ut.Categorical([[0.7, 0.3], [0.3, 0.7]]), ["rain[t-1]"], ut.Categorical([0.5, 0.5]))
    return ut.DBN({"rain": rain, "umbrella": ut.Node(ut.Categorical([[0.9, 0.1], [0.2, 0.8]]), ["rain"])})


def coupled(rng, count, states=3):
    """Each chain follows itself and its neighbours, and has a sensor."""
    names = [f"x{i}" for i in range(count)]
    nodes = {name: chain(rng, name, names[max(i - 1, 0) : i + 2], states) for i, name in enumerate(names)}
    sensor = 0.6 * np.eye(states) + 0.4 * table(rng, count, states, states)
    return ut.DBN(nodes | {f"seen_{n}": ut.Node(ut.Categorical(sensor[i]), [n]) for i, n in enumerate(names)})


def factorial(rng, count, states=3):
    """Independent chains with one sensor of them all."""
    nodes = {f"x{i}": chain(rng, f"x{i}", [f"x{i}"], states) for i in range(count)}
    return ut.DBN(nodes | {"seen": ut.Node(ut.Categorical(table(rng, *[states] * count, 4)), list(nodes))})
