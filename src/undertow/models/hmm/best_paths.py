"""`HMM.decode` with `best=`. Any chain of single steps runs on the sparse kernels, with the moves that it allows."""

from functools import partial
from typing import TYPE_CHECKING, cast
from weakref import WeakKeyDictionary

import numpy as np

from undertow import checks
from undertow.algorithms.discrete.observations import Observations
from undertow.algorithms.discrete.sparse.packed import packed_from
from undertow.algorithms.discrete.sparse.passes import Chain, Viterbi
from undertow.algorithms.discrete.structure import predictors_of
from undertow.arrays import Floats
from undertow.core import verbs
from undertow.core.model import STATE
from undertow.data import Data
from undertow.distributions.categorical import Categorical
from undertow.errors import UndertowError
from undertow.frozen import refusing_overflow
from undertow.models.hmm.chain_engine import ChainEngine
from undertow.models.hmm.emissions import Emissions
from undertow.models.hmm.sparse_transition import SparseTransition
from undertow.models.network.engine import NetworkEngine
from undertow.partitions.partitions import Partitions
from undertow.results import BestPaths, Path

if TYPE_CHECKING:
    from undertow.models.hmm.model import HMM

_moves: "WeakKeyDictionary[HMM, SparseTransition]" = WeakKeyDictionary()  # a tagger decodes sentence by sentence


@refusing_overflow
def best_paths(engine: NetworkEngine, data: Data, count: int) -> BestPaths:
    model, count = cast("HMM", engine.model), checks.count("best", count, 1)
    if isinstance(engine, ChainEngine) and model._sparse is None:
        raise UndertowError(f"best= cannot be combined with {type(model._moves).__name__}. Leave it out.")
    if isinstance(data, Partitions):
        return cast(BestPaths, data.map(partial(best_paths, engine, count=count)))
    observations = engine.read(rows := verbs.bound(engine, data))
    index, states = observations.index, len(model.labels)
    count = min(count, states ** min(int(index.lengths.max()), 64))
    search = Viterbi(_chain(model, observations), Emissions(model._network.laws, observations), index)
    codes, logs = search.best(count)
    paths = [
        verbs._about(Path({STATE: codes[rank]}, model._network.labels, index, logs[:, rank]), engine, rows)
        for rank in np.flatnonzero(logs.max(axis=0) > -np.inf)
    ]
    return BestPaths(paths, engine.score(observations, per_sequence=True))


def _chain(model: "HMM", data: Observations) -> Chain:
    law, first, states = model._moves, model._network.laws[STATE, 0], len(model.labels)
    if model not in _moves:
        table = law.probs if isinstance(law, Categorical) else np.broadcast_to(1.0, (states, states))
        _moves[model] = model._sparse or SparseTransition.of_dense(table)
    layout, moves = _moves[model].pattern.layout, _moves[model].moves
    if isinstance(first, Categorical):
        starts = packed_from(first.rows, layout)
    else:
        inputs = data.values[predictors_of(STATE, 0)][data.index.offsets[:-1]]
        starts = packed_from(np.exp(first.log_density(inputs.T).T), layout)

    def varying(rows: slice) -> Floats:
        with np.errstate(divide="ignore"):
            return law.log_density(data.values[predictors_of(STATE)][rows].T).T

    return Chain(layout, moves, starts, varying if law.predictors else None)
