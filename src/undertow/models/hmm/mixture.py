"""A mixture of HMMs: a network in which a static node chooses among them."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Self, cast

from numpy.typing import ArrayLike

from undertow import checks
from undertow.arrays import Floats
from undertow.core import verbs
from undertow.core.model import STATE
from undertow.data import Data
from undertow.data.index import unused_name
from undertow.distributions.base import Distribution, Varying
from undertow.distributions.categorical import Categorical
from undertow.distributions.link import Linear
from undertow.distributions.stacking import stacked
from undertow.distributions.transition import Transition
from undertow.errors import UndertowError
from undertow.frozen import refusing_overflow
from undertow.models.hmm import mixture_printing
from undertow.models.hmm.base import ChainModel
from undertow.models.hmm.model import HMM
from undertow.models.network.engine import NetworkEngine
from undertow.models.network.nodes import Network, Node
from undertow.partitions.partitions import Partitions
from undertow.results import Path, Posterior
from undertow.results.report import Table

if TYPE_CHECKING:
    from undertow.models.hmm.learning import HMMLearner

GROUP = "group"
_ALIKE = "The HMMs of a mixture may differ only in their numbers."


class MixtureHMM(ChainModel):
    """Each sequence belongs to one of G hidden groups, and follows that group's HMM throughout.

    `HMM.learn(data, states, groups=G)` finds one. Its results hold "group" beside "state". A state's number has a
    meaning only within its group.

    Parameters
    ----------
    shares : array of shape (G,), or Linear
        The chance of each group. A `Linear` gives their log odds from covariates on each sequence's first row.
    hmms : sequence of G HMMs
        They have the same states, columns and kinds of distribution, and differ in their numbers.
    labels : sequence of G names
        The groups; by default 0, 1, ...

    Examples
    --------
    >>> steady = ut.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], ut.Poisson([1, 9]))
    >>> restless = steady.replace(transition=[[0.2, 0.8], [0.8, 0.2]])
    >>> people = ut.MixtureHMM([0.5, 0.5], [steady, restless], labels=["steady", "restless"])
    >>> people.membership([[0, 1, 0, 2], [8, 1, 11, 0]])["group"].probs.round(2)
    array([[0.99, 0.01],
           [0.  , 1.  ]])
    """

    @refusing_overflow
    def __init__(self, shares: Varying, hmms: Sequence[HMM], labels: Sequence[Hashable] | None = None) -> None:
        if not isinstance(hmms, list | tuple) or not hmms or not all(isinstance(each, HMM) for each in hmms):
            raise UndertowError(f"hmms must be a list with an HMM for each group, not {hmms!r:.60}.")
        self.shares = shares if isinstance(shares, Linear) else checks.probabilities("shares", shares)
        self.hmms = tuple(hmms)
        if (shape := (self.shares.intercept if isinstance(self.shares, Linear) else self.shares).shape) != (len(hmms),):
            raise UndertowError(f"shares must have shape ({len(hmms)},), one for each HMM, not {shape}.")
        first, chances = hmms[0], Categorical(self.shares, labels)
        self.labels, self.continuous = chances.labels, first.continuous
        _check_alike(hmms)
        columns = {name for role in first._own_roles for name in (role.name, *(role.columns or ()))}
        group = unused_name(GROUP, columns | set(chances.inputs))
        nodes = {group: Node(chances, static=True)}
        for name, node in first._network.nodes.items():
            own = [hmm._network.nodes[name] for hmm in hmms]
            law = _stacked([each.distribution for each in own], "The transition" if name == STATE else repr(name))
            initial = _stacked([each.initials[0] for each in own], "The start") if node.initials else None
            nodes[name] = Node(law, (group, *node.parents), initial, columns=node.columns)
        self._network, self._hidden, self._emitted = Network(nodes), (group, STATE), first._emitted
        self._network.unmeasured, self._seconds = first._network.unmeasured, first._seconds
        roles = self._network.roles(self._emitted, lone=first.column)
        self._own_roles = [first._own_roles[0], *roles[1:]]

    @property
    def _engine_class(self) -> type[NetworkEngine]:
        first: HMM = self.hmms[0]
        return first._engine_class if first.continuous else NetworkEngine  # not that of a mostly zero table

    def _learner_class(self, single: "type[HMMLearner]") -> "type[HMMLearner]":
        from undertow.models.hmm.mixture_learning import LEARNERS

        return LEARNERS[single]

    def _tables(self) -> Iterator[str | Table]:
        yield f"Mixture of {len(self.hmms)} HMMs with {len(self.hmms[0].labels)} states each"
        yield from mixture_printing.tables(self, {})

    def _with_named_columns(self) -> Self:
        return self.replace(hmms=[hmm._with_named_columns() for hmm in self.hmms])

    def smooth(self, data: Data, *, joint: bool = False, known: str | None = None, at: Data | None = None) -> Posterior:
        """The group and the state on each row, given all rows; or in continuous time, `at` other times.

        With `joint`, `.joint("state")` has axes for the group, the state before and the state.
        """
        return self._smooth(data, joint, known, at)

    def decode(self, data: Data, *, known: str | None = None) -> Path:
        """The most probable pair of a group and a path of the state."""
        return verbs.decode(self._knowing(known), data)

    def membership(self, data: Data, *, known: str | None = None) -> Posterior:
        """The chance of each group, with one row for each sequence."""
        if isinstance(data, Partitions):
            return data.map(partial(self.membership, known=known))  # type: ignore[return-value]
        engine = self._engine_class(self, self._hidden[:1], latent=self._hidden, known=self._knowing(known).known)
        return verbs.filter(engine, data).per_sequence()

    def shares_at(self, inputs: Mapping[str, ArrayLike]) -> Floats:
        """The (G,) chances of each group before any row is seen, where each covariate holds a number or a label.

        Lists of those give (values, G).
        """
        if not isinstance(self.shares, Linear):
            raise UndertowError("The shares of the groups depend on no covariate. Read .shares instead.")
        if not isinstance(inputs, Mapping):
            raise UndertowError(f'inputs must be a dict by covariate, such as {{"age": 30}}, not {inputs!r:.60}.')
        return cast(Categorical, Categorical(self.shares).at(inputs)).probs


def _check_alike(hmms: Sequence[HMM]) -> None:
    first = hmms[0]
    for at, other in enumerate(hmms):
        if isinstance(other._moves, Transition) and other._engine_class is not NetworkEngine and not other.continuous:
            raise UndertowError(
                f"Groups cannot be combined with {type(other._moves).__name__}. Use a table, a Logit or Rates."
            )
        if other.labels != first.labels:
            raise UndertowError(f"hmms[{at}] has the states {other.labels}, and hmms[0] {first.labels}. {_ALIKE}")
        if other._own_roles != first._own_roles:
            raise UndertowError(f"hmms[{at}] reads other columns than hmms[0]. {_ALIKE}")


def _stacked(laws: Sequence[Distribution], what: str) -> Distribution:
    try:
        return stacked(laws, laws[0].shape, what)
    except UndertowError as error:
        raise UndertowError(f"{_ALIKE} {error}") from None
