"""The verbs that an HMM and a mixture of HMMs share."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Unpack

from numpy.typing import ArrayLike

from undertow import checks
from undertow.arrays import Floats
from undertow.checks import Seed
from undertow.core import verbs
from undertow.core.columns import Role
from undertow.core.model import STATE
from undertow.core.stream import Stream
from undertow.data import Data, Sequences
from undertow.distributions.transition import Transition
from undertow.errors import UndertowError
from undertow.frozen import refusing_overflow
from undertow.learning import Fit, Options, checked
from undertow.learning.constraints import Constraints, Entries, Pseudocounts
from undertow.models.network.engine import NetworkEngine
from undertow.models.network.model import NetworkModel
from undertow.partitions.subsample import subsampled
from undertow.results import Posterior, Sample

if TYPE_CHECKING:
    from distributed import Client

    from undertow.models.hmm.learning import HMMLearner

_SEEN_STATE = f"{STATE}_"  # what results call an observed column named "state"


class ChainModel(NetworkModel):
    """A network with one hidden chain, whose state may be `known` on some rows."""

    _hidden: tuple[str, ...] = (STATE,)
    _own_roles: Sequence[Role]

    @property
    def _engine_class(self) -> type[NetworkEngine]:
        return NetworkEngine

    def _learner_class(self, single: "type[HMMLearner]") -> "type[HMMLearner]":
        """What fits this model, given what would fit one HMM."""
        return single

    @property
    def _transition(self) -> Transition | None:
        """What supplies the learner, unless that is a plain table."""
        moves = self._network.nodes[STATE].distribution
        return moves if isinstance(moves, Transition) else None

    def _roles(self, data: Sequences | None) -> Sequence[Role]:
        if data is not None and data.names and _SEEN_STATE in data.names:  # as a sample has it, beside the hidden one
            return [
                role._replace(columns=tuple(_SEEN_STATE if name == STATE else name for name in role.columns))
                if role.columns
                else role
                for role in self._own_roles
            ]
        return self._own_roles

    @cached_property
    def _engine(self) -> NetworkEngine:
        return self._engine_class(self, self._hidden, latent=self._hidden)

    def _knowing(self, known: str | None, joint: bool = False) -> NetworkEngine:
        """The engine that also reads the state from a column."""
        if known is None and not joint:
            return self._engine
        if not isinstance(known, str | None):
            raise UndertowError(f"known must name a column of states, not {known!r:.60}.")
        roles = [] if known is None else [Role(STATE, 1, (known,))]
        return self._engine_class(self, self._hidden, latent=self._hidden, joint=[STATE] * joint, known=roles)

    def _smooth(self, data: Data, joint: bool, known: str | None, at: Data | None) -> Posterior:
        engine = self._knowing(known, checks.flag("joint", joint))
        if at is not None and joint:
            raise UndertowError("joint=True pairs the rows of the data, so it cannot be combined with at=.")
        return verbs.smooth(engine if at is None else engine.at(at), data)

    def log_likelihood(
        self, data: Data, *, per_sequence: bool = False, per_row: bool = False, known: str | None = None
    ) -> float | Floats:
        """The natural log of the probability of the data; or an array, of each sequence's or of each row's.

        In this and every verb, `known` names a column that gives the state on some or all rows.
        """
        return verbs.log_likelihood(self._knowing(known), data, per_sequence, per_row)

    def predict(self, data: Data, *, known: str | None = None) -> Posterior:
        """The state and the observations on each row, given the rows before it."""
        return verbs.predict(self._knowing(known), data)

    def residuals(self, data: Data, *, known: str | None = None) -> Sample:
        """Where each numeric cell lies in its prediction, as a normal score (pseudo-residuals).

        If the model is right, each column is independent standard normal; for counts, roughly so.
        """
        return verbs.residuals(self._knowing(known), data)

    def filter(self, data: Data, *, known: str | None = None) -> Posterior:
        """The state on each row, given the rows up to it."""
        return verbs.filter(self._knowing(known), data)

    def forecast(self, data: Data, steps: int, *, inputs: Data | None = None, known: str | None = None) -> Posterior:
        """The state and the observations on the `steps` rows after each sequence, whose covariates are `inputs`."""
        return verbs.forecast(self._knowing(known), data, steps, inputs)

    def sample(
        self,
        steps: int | None = None,
        *,
        times: ArrayLike | None = None,
        inputs: Data | None = None,
        given: Data | None = None,
        draws: int = 1,
        rng: Seed = None,
        known: str | None = None,
    ) -> Sample:
        """Simulate `draws` sequences of `steps` rows, which may follow `given` data; or draw those data's paths."""
        if known is not None and given is None:
            raise UndertowError("known= names a column of given=data. Give both, or neither.")
        return verbs.sample(self._knowing(known), steps, times, inputs, given, draws, rng)

    def stream(self, lag: int = 0, *, known: str | None = None) -> Stream:
        """An online filter. With `lag`, each row is answered that many rows later, with that much hindsight."""
        return Stream(self._knowing(known), lag)

    @refusing_overflow
    def fit(
        self,
        data: Data,
        *,
        fixed: Entries = (),
        tied: Entries = (),
        pseudocounts: Pseudocounts = None,
        start: Literal["free", "stationary"] = "free",
        known: str | None = None,
        client: "Client | None" = None,
        **options: Unpack[Options],
    ) -> Fit:
        """Climb from this model's numbers to the nearest maximum of the likelihood. Zeros in tables stay zero.

        Parameters
        ----------
        fixed, tied : names, or a dict of arrays by name
            The parameters to hold, or masks of their entries; and those to tie, or their entries' group numbers.
        **options
            `max_iter`, `tol`, `checkpoint` and `progress`.
        pseudocounts : float, or a dict of floats or arrays by name
            Added to the counts of every table, or of those that it names.
        start : "free" or "stationary"
            Whether row 0 has chances of its own, or the chain's stationary ones.
        known : str
            A column that gives the state on some or all rows.
        client : dask.distributed.Client
            Spreads the work over its cluster.
        """
        from undertow.models.hmm import learning

        data, limits = subsampled(data, client, not self.continuous), Constraints(fixed, tied, pseudocounts)
        return learning.fit(self, data, known, start, limits, checked(options)).to(data, known=known)
