"""The options with which `fit` learns a DBN's arcs."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

from undertow.errors import UndertowError


@Parameter(name="*", group=Group("Learning a DBN's arcs", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class Search:
    """The settings of `learn_parents`."""

    arcs: bool = False
    "Learn a DBN in which every column is a discrete node."
    static: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None
    "The columns with one value for a sequence; by default, those that never change."
    score: Literal["bic", "bdeu"] | None = None
    "How arcs are judged; bic by default."
    prior_rows: float | None = None
    "BDeu's equivalent sample size."
    max_lag: int | None = None
    "How many rows back a parent may be; 1 by default."
    max_parents: int | None = None
    "The most parents for a node."
    required: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None
    "Arcs to keep, each as CHILD=PARENT, such as `wet=rain` or `'wet=rain[t-1]'`."
    forbidden: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None
    "Arcs to rule out, in the same form."

    def options(self) -> dict[str, Any]:
        """As arguments of `DBN.learn`."""
        options = {name: value for name, value in asdict(self).items() if name != "arcs" and value is not None}
        if options and not self.arcs:
            raise UndertowError(f"--{next(iter(options)).replace('_', '-')} applies only with --arcs.")
        for name in options.keys() & {"required", "forbidden"}:
            parents: dict[str, list[str]] = {}
            for word in options[name]:
                child, _, parent = map(str.strip, word.partition("="))
                if not (child and parent):
                    raise UndertowError(f"--{name} takes arcs as CHILD=PARENT, such as wet=rain, not {word!r}.")
                parents.setdefault(child, []).append(parent)
            options[name] = parents
        return options


NO_SEARCH = Search()
