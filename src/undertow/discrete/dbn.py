"""The dynamic Bayesian network."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Unpack

from undertow import checks
from undertow.data import Sequences
from undertow.discrete.engine.factors import Pattern, factorise
from undertow.discrete.engine.observations import Columns
from undertow.discrete.folding import unroll
from undertow.discrete.forecast import forecast
from undertow.discrete.model import DiscreteModel
from undertow.discrete.network import Network, Node, parse_parent
from undertow.discrete.planning.tree import METHODS, Cost, plan
from undertow.discrete.sampling import sample
from undertow.discrete.stream import Stream
from undertow.distributions.constraints import Constraints
from undertow.distributions.linear import Logit
from undertow.errors import UndertowError
from undertow.learning import Fit, Options, checked
from undertow.results import Path, Posterior, Sample

if TYPE_CHECKING:
    from undertow.discrete.unrolled import StaticNetwork


class DBN(DiscreteModel):
    """A template of `Node`s, by name, that repeats on every row. A node without a column is hidden.

    Every verb is exact. `method` is "interface" (junction trees), "flat" (one dense transition matrix) or
    "auto", which takes the cheaper by `cost`.
    """

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        if not isinstance(nodes, Mapping) or not nodes:
            raise UndertowError('A DBN needs a dict of nodes by name, such as {"rain": ut.Node(...)}.')
        for name, node in nodes.items():
            if not isinstance(name, str) or not name or parse_parent(name) != (name, 0):
                raise UndertowError(f"A node's name must be text with no [t] suffix, not {name!r}.")
            if not isinstance(node, Node):
                raise UndertowError(f"{name!r} must be a ut.Node(distribution, parents), not {node!r}.")
            if isinstance(node.distribution, Logit):
                raise UndertowError(f"{name!r} is a Logit, which serves only as the transition of an HMM.")
        self.nodes = MappingProxyType(dict(nodes))
        self._network = Network(nodes)

    @property
    def parents(self) -> dict[str, tuple[str, ...]]:
        """Each node's parents."""
        return {name: node.parents for name, node in self.nodes.items()}

    def _columns(self, data: Sequences) -> Columns:
        wanted = {
            name: (name,) if node.columns is None or name in (data.names or ()) else node.columns
            for name, node in self.nodes.items()
        }
        names = [column for columns in wanted.values() for column in columns]
        found = {
            name: columns for name, columns in wanted.items() if any(data.find(c, names) for c in columns)
        }
        present = [column for columns in found.values() for column in columns]
        data.check_names(present, [column for column in names if column not in present])
        return found

    def _chosen(self, what: str, names: Any, discrete: bool = True) -> tuple[str, ...]:
        """Validate a list of nodes; None means all."""
        network = self._network
        if names is None:
            return tuple(network.labels if discrete else network.nodes)
        chosen = tuple(names) if isinstance(names, list | tuple | set | frozenset) else (names,)
        for name in chosen:
            if not isinstance(name, str) or name not in network.nodes:
                raise UndertowError(f"{what} names {name!r}, {network.no_such_node(name)}")
            if discrete and name not in network.labels:
                raise UndertowError(f"{what} takes discrete nodes, but {name!r} is continuous.")
        return tuple(dict.fromkeys(chosen))

    def cost(self, observed: Any = (), *, method: str = "auto") -> Cost:
        """The price of one row of exact inference when the `observed` nodes have no gaps. Allocates nothing."""
        given = frozenset(self._chosen("observed", observed, discrete=False))
        factors = factorise(self._network.structure, Pattern(given & set(self._network.labels), given))
        return plan(factors.template, checks.choice("method", method, ("auto", *METHODS))).cost

    def unroll(self, steps: int) -> "StaticNetwork":
        """The first `steps` rows as one network, in which `rain` on row 0 is `rain_0`."""
        from undertow.discrete.unrolled import StaticNetwork

        return StaticNetwork(unroll(self._network, steps))

    def log_likelihood(self, data: Any, *, per_sequence: bool = False, method: str = "auto") -> Any:
        """The natural log of the probability of the data: a float, or an array with `per_sequence`."""
        return self._log_likelihood(data, per_sequence, method)

    def filter(self, data: Any, *, nodes: Any = None, method: str = "auto") -> Posterior:
        """Every discrete node, or only `nodes`, on each row, given the rows up to it."""
        return self._posterior(data, "filter", self._chosen("nodes", nodes), (), method)

    def smooth(self, data: Any, *, nodes: Any = None, joint: Any = (), method: str = "auto") -> Posterior:
        """Every discrete node, or only `nodes`, on each row, given all rows.

        For each node in `joint`, `.joint(node)` is its posterior together with its parents.
        """
        families = self._chosen("joint", None if joint is True else joint or ())
        return self._posterior(data, "smooth", self._chosen("nodes", nodes), families, method)

    def decode(self, data: Any, *, method: str = "auto") -> Path:
        """The jointly most probable values of the nodes that have children.

        Unobserved childless nodes are summed out, then shown at their likeliest value given that path.
        """
        return self._decode(data, self._chosen("nodes", None), method)

    def forecast(self, data: Any, steps: int, *, method: str = "auto") -> Posterior:
        """Every node on the `steps` rows after each sequence."""
        return forecast(self, data, steps, method)

    def sample(
        self,
        steps: int | None = None,
        *,
        rng: Any = None,
        given: Any = None,
        draws: int = 1,
        method: str = "auto",
    ) -> Sample:
        """Simulate `draws` sequences of `steps` rows, or draw the discrete nodes' paths `given` data."""
        values, index = sample(self, steps, rng, given, draws, self._chosen("nodes", None), method)
        return Sample(values, index, labels=self._network.labels, observed=list(values))

    def stream(self, lag: int = 0, *, nodes: Any = None, soft: Any = (), method: str = "auto") -> Stream:
        """An online filter; with `lag`, each row is answered that many rows later, with that much hindsight.

        `soft` names the nodes that may get soft evidence.
        """
        return Stream(
            self, lag, self._chosen("nodes", nodes), tuple(self.nodes), self._chosen("soft", soft), method
        )

    def fit(
        self,
        data: Any,
        *,
        fixed: Any = (),
        tied: Any = (),
        pseudocounts: Any = None,
        **options: Unpack[Options],
    ) -> Fit:
        """Climb from this model's numbers to the nearest maximum of the likelihood. Zeros in tables stay zero.

        `fixed` names nodes or parameters to hold, as in "rain.initial" or "speed.sd", or maps names to masks of
        entries. `tied` names parameters that all states share. `pseudocounts` are added to the counts of every
        table, or of those it names.
        """
        from undertow.discrete.learning import dbn

        return dbn.fit(self, data, Constraints(fixed, tied, pseudocounts), checked(options))

    @staticmethod
    def learn(
        data: Any,
        parents: Any = None,
        *,
        hidden: Any = None,
        static: Any = None,
        distributions: Any = None,
        tied: Any = (),
        pseudocounts: Any = None,
        starts: int | None = None,
        rng: Any = 0,
        score: str | None = None,
        max_lag: int | None = None,
        max_parents: int | None = None,
        required: Any = None,
        forbidden: Any = None,
        prior_rows: float | None = None,
        **options: Unpack[Options],
    ) -> Fit:
        """Search for the best network in which each node has the `parents` listed for it.

        `hidden` gives the number of states, or the labels, of each node that has no column. `distributions`
        gives childless nodes a kind, such as `ut.Poisson`; by default each gets one that suits its column.
        `starts` is the number of starting points. The rest are as for `fit`.

        Without `parents`, the arcs are learned too: `ut.learn_parents` explains `score` and the five after it.
        """
        from undertow.discrete.learning import dbn
        from undertow.discrete.structure.parents import settled

        search = (score, max_lag, max_parents, required, forbidden, prior_rows)
        data, parents, static, distributions = settled(data, parents, hidden, static, distributions, search)
        limits = Constraints((), tied, pseudocounts)
        return dbn.learn(data, parents, hidden, static, distributions, limits, starts, rng, checked(options))
