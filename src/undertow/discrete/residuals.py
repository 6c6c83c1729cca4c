"""Pseudo-residuals of an HMM: where each value lies in its one-step forecast."""

from typing import Any

import numpy as np

from undertow.discrete.hmm import HMM, STATE, TRANSITION
from undertow.distributions.linear import Logit
from undertow.errors import UndertowError
from undertow.results import Sample

_BLOCK = 2**14


def residuals(model: HMM, data: Any) -> Sample:
    from scipy.special import ndtri

    sequences, observations = model._observe(data)
    nodes = {name: model._network.nodes[name] for name in model._emitted if name in observations.values}
    if not nodes:
        raise UndertowError("Residuals need a numeric column, but every emission of this model is categorical.")
    filtered, rows = model.filter(sequences)[STATE].probs, len(sequences.index)
    firsts = np.zeros(rows, bool)
    firsts[sequences.index.offsets[:-1]] = True
    found = {name: np.empty((rows, node.distribution.dims or 1)) for name, node in nodes.items()}
    for start in range(0, rows, _BLOCK):
        block = np.arange(start, min(start + _BLOCK, rows))
        moves = model.transition
        if isinstance(moves, Logit):
            moves = moves.probs(np.nan_to_num(observations.values[TRANSITION][block, 1:]))
        ahead = np.where(firsts[block, None], model.start, (filtered[block - 1, None] @ moves)[:, 0])
        for name, node in nodes.items():
            x = observations.values[name][block].T
            with np.errstate(all="ignore"):
                below = (node.distribution.cdf(x) * ahead.T).sum(axis=-2)
            found[name][block] = ndtri(np.clip(below, 1e-16, 1 - 1e-16)).T.reshape(len(block), -1)
    columns: dict[str, Any] = {}
    for name, node in nodes.items():
        if node.columns is not None:
            columns |= dict(zip(node.columns, found[name].T, strict=True))
        else:
            columns[name] = found[name] if node.distribution.dims else found[name][:, 0]
    return Sample(columns, sequences.index)
