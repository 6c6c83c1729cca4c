"""What `method=` chooses: how to plan a network's factors, and how to run the plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from undertow import checks
from undertow.algorithms.discrete.answers import Answers
from undertow.algorithms.discrete.factors import Factors, Term
from undertow.algorithms.discrete.kernels.semiring import LOG, SUM
from undertow.algorithms.discrete.planning.boyen_koller import Clustered, cluster_plan, clustered, fully_factored, grown
from undertow.algorithms.discrete.planning.junction_tree import METHODS, Cost, Plan, plan
from undertow.algorithms.discrete.planning.particle_plan import NOTHING, ParticleSet, swarm_plan
from undertow.algorithms.discrete.planning.program import Goal
from undertow.algorithms.discrete.planning.template import Template
from undertow.algorithms.discrete.run import Problem, Start, run
from undertow.algorithms.discrete.unrolled import run_unrolled
from undertow.arrays import Floats
from undertow.errors import ImpossibleEvidence, UndertowError
from undertow.models.network.nodes import Network, spell_parent

PARTICLES = 1000
_CLUSTER_STATES = (64, 16, 1)  # tried in turn, until a row costs at most
_AFFORDABLE = 2**15  # operations for each variable of the interface


@dataclass(frozen=True)
class Method:
    """An exact method that hands the whole interface from row to row."""

    name: str
    approximate: ClassVar = False
    whole_interface: ClassVar = True
    lacks: ClassVar[tuple[str, ...]] = ()  # verbs
    remedy: ClassVar = (
        "Observe more of the nodes that link one slice to the next, or remove arcs. Or ask for an approximate "
        'answer with method="boyen_koller" or method="particle".'
    )

    def plan(self, factors: Factors) -> tuple[Factors, Plan]:
        """The plan, and the factors as it names them."""
        return factors, plan(factors.template, self.name)

    def run(
        self, problem: Problem, goal: Goal, results: Sequence[Any] = (), semiring: int = SUM, **options: Any
    ) -> Floats:
        """Fill the results, and return the log-likelihood of each sequence."""
        return run(problem, goal, results, semiring, **options).log_likelihoods

    def diagnostics(self, answers: Answers) -> dict[str, Any]:
        return {}

    def repeating(self, template: Template) -> "Method":
        """This method, held to the choices that it made for a template, so that beliefs pass between their plans."""
        return self


@dataclass(frozen=True)
class Unrolled(Method):
    whole_interface: ClassVar = False
    lacks: ClassVar = ("cost", "stream", "fit", "per_row")

    def plan(self, factors: Factors) -> tuple[Factors, Plan]:
        """The real plans wait for the lengths of the sequences."""
        return factors, Plan(factors.template, (), Cost(self.name, 0, 0, 0, 0), 0, 0)

    def run(
        self, problem: Problem, goal: Goal, results: Sequence[Any] = (), semiring: int = SUM, **options: Any
    ) -> Floats:
        return run_unrolled(problem, goal, results, semiring, options.get("seed", 0))


@dataclass(frozen=True)
class BoyenKoller(Method):
    clusters: Any  # None, the most states in one, "factored", tuples of names, or a template that has them
    approximate: ClassVar = True
    whole_interface: ClassVar = False
    lacks: ClassVar = ("decode", "sample")
    remedy: ClassVar = 'Use smaller clusters, clusters="factored" or method="particle".'

    @lru_cache(maxsize=64)  # noqa: B019 - a method is only a small value
    def plan(self, factors: Factors) -> tuple[Factors, Plan]:
        template = self._template(factors.template)

        def renamed(term: Term) -> Term:
            names = dict(zip(term.hidden, template.alias(term.hidden), strict=True))
            return term if term.kind == "absent" else term._replace(axes=tuple(names.get(a, a) for a in term.axes))

        constants = tuple(tuple(map(renamed, terms)) for terms in factors.constants)
        evidence = tuple(tuple(tuple(map(renamed, terms)) for terms in row) for row in factors.evidence)
        return replace(factors, template=template, constants=constants, evidence=evidence), cluster_plan(template)

    def repeating(self, template: Template) -> Method:
        return replace(self, clusters=template)

    def _template(self, template: Template) -> Clustered:
        if isinstance(self.clusters, Clustered):
            return fully_factored(template) if self.clusters.copies else clustered(template, self.clusters.clusters)
        if isinstance(self.clusters, int):
            return clustered(template, grown(template, self.clusters))
        if isinstance(self.clusters, tuple):
            groups = {name: group for group in self.clusters for name in group}
            members: dict[Any, list[Any]] = {}
            for variable in template.interface:
                members.setdefault(groups.get(variable[0], variable[0]), []).append(variable)
            return clustered(template, list(map(tuple, members.values())))
        for states in _CLUSTER_STATES if self.clusters is None else ():
            candidate = clustered(template, grown(template, states))
            if cluster_plan(candidate).cost.operations <= _AFFORDABLE * max(len(template.interface), 8):
                return candidate
        return fully_factored(template)

    def run(
        self, problem: Problem, goal: Goal, results: Sequence[Any] = (), semiring: int = SUM, **options: Any
    ) -> Floats:
        """Only the forward pass checks itself, and the product of many backward messages can leave float64."""
        template, index = problem.plan.template, problem.observations.index
        tables = dict(zip(template.queries, results, strict=False))
        for safer in (semiring, LOG):
            terms, sound = run(problem, goal, results, safer, **options).log_likelihoods, np.ones(len(index), bool)
            for phase, part in enumerate(template.slices if goal == "smooth" else ()):
                elsewhere = index.ages().clip(max=template.lags) != phase
                for scope in part.queries:
                    sound &= elsewhere | (np.abs(np.einsum("rs->r", tables[scope]) - 1) < 1e-6)
            if sound.all():
                return terms
        raise ImpossibleEvidence(
            f"The data are impossible under this model: the rows after "
            f"{index.where(int(sound.argmin()))} rule out every state there. "
            "Check those rows, or replace the model's zeros with small probabilities."
        )

    def diagnostics(self, answers: Answers) -> dict[str, Any]:
        template: Any = answers.template
        if template.copies:
            return {"clusters": "factored"}
        return {"clusters": [list(map(spell_parent, cluster)) for cluster in template.clusters if cluster]}


@dataclass(frozen=True)
class Particles(Method):
    count: int
    rng: np.random.Generator = field(compare=False)
    approximate: ClassVar = True
    whole_interface: ClassVar = False
    lacks: ClassVar = ("smooth", "decode", "sample", "stream", "fit")
    remedy: ClassVar = "Use fewer particles."

    def plan(self, factors: Factors) -> tuple[Factors, Plan]:
        template, draws = factors.template, []
        for phase, (families, part) in enumerate(zip(factors.structure.slices, template.slices, strict=True)):
            hidden = {variable for scope in (*part.constants, *part.evidence) for variable in scope}
            absent = [variable for variable in template.interface if variable[1] and not phase]
            draws.append((NOTHING, *absent, *((f.node, 0) for f in families if (f.node, 0) in hidden)))
        slices = tuple(part._replace(queries=((NOTHING,), *part.queries)) for part in template.slices)
        sizes = (*template.sizes, (NOTHING[0], 1))
        particle_set = ParticleSet(sizes, template.interface, template.static, slices, self.count, tuple(draws))
        return replace(factors, template=particle_set), swarm_plan(particle_set)

    def run(
        self, problem: Problem, goal: Goal, results: Sequence[Any] = (), semiring: int = SUM, **options: Any
    ) -> Floats:
        index = problem.observations.index
        beliefs = np.zeros((index.count, problem.plan.template.belief_size))
        beliefs[:, -1] = self.rng.integers(2**52, size=index.count)  # each sequence's random counter
        try:
            return run(problem, goal, results, LOG, start=Start(beliefs, 0), **options).log_likelihoods
        except ImpossibleEvidence as error:
            raise ImpossibleEvidence(
                f"Either {self.count:,} particles were too few to keep a state that the data need, and more "
                f"will help, or this holds: {error}"
            ) from None

    def diagnostics(self, answers: Answers) -> dict[str, Any]:
        return {"effective_sample_size": answers.tables[NOTHING,][:, 0]}


EXACT: Mapping[str, Method] = {name: Method(name) for name in ("auto", *METHODS)} | {"unrolled": Unrolled("unrolled")}


def choose(
    network: Network, verb: str, name: Any, clusters: Any = None, particles: Any = None, rng: Any = None
) -> Method:
    """The method that a user's arguments ask for."""
    checks.choice("method", name, (*EXACT, "boyen_koller", "particle"))
    given = (("clusters", clusters, "boyen_koller"), ("particles", particles, "particle"), ("rng", rng, "particle"))
    for argument, value, owner in given:
        if value is not None and name != owner:
            raise UndertowError(f'{argument} applies only to method="{owner}". Choose that, or leave it out.')
    if name == "boyen_koller":
        method: Method = BoyenKoller(name, _clusters(network, clusters))
    elif name == "particle":
        count = checks.count("particles", PARTICLES if particles is None else particles, 1)
        method = Particles(name, count, checks.generator(rng))
    else:
        method = EXACT[name]
    if verb in method.lacks:
        other = "auto" if verb in BoyenKoller.lacks or not method.approximate else "boyen_koller"
        raise UndertowError(f'method="{name}" does not serve {verb}. Use method="{other}".')
    return method


def _clusters(network: Network, clusters: Any) -> Any:
    if clusters is None or (isinstance(clusters, str) and clusters == "factored"):
        return clusters
    if isinstance(clusters, int | np.integer):
        return checks.count("clusters", clusters, 1)
    if not isinstance(clusters, list | tuple) or not all(isinstance(group, list | tuple) for group in clusters):
        raise UndertowError(
            'clusters must be lists of nodes, as in [["a", "b"], ["c"]], the most states that a cluster may '
            f'have, or "factored", not {clusters!r}.'
        )
    groups, seen = tuple(checks.names("Each cluster", group) for group in clusters), set()
    for name in (name for group in groups for name in group):
        if name not in network.nodes:
            raise UndertowError(f"clusters names {name!r}, {network.no_such_node(name)}")
        if name in seen:
            raise UndertowError(f"clusters names {name!r} twice. Put each node in one cluster.")
        seen.add(name)
    return groups
