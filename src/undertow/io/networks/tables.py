"""A discrete network as files hold it: for each node, its states, its parents and a table of numbers."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from undertow.arrays import Floats
from undertow.distributions.categorical import Categorical
from undertow.errors import TooLarge, UndertowError
from undertow.files import naming
from undertow.models.dbn.model import DBN
from undertow.models.dbn.static_network import StaticNetwork, slices_of
from undertow.models.hmm.base import ChainModel
from undertow.models.network.nodes import MAX_PARENTS, Node

ROUNDING = 1e-3  # other tools write as few as four decimals
MAX_ENTRIES = 20_000_000

Network = DBN | StaticNetwork
Shape = tuple[int, ...]
Entry = TypeVar("Entry")


class CPT(NamedTuple):
    """A conditional probability table. `probs` has an axis for each parent, and then the node's."""

    labels: list[str]
    parents: Sequence[str]
    probs: Floats


def by_name(entries: Iterable[tuple[str, Entry]], what: str) -> dict[str, Entry]:
    """A dict of entries that each have a name of their own."""
    entries = list(entries)
    if repeated := [name for name, count in Counter(name for name, _ in entries).items() if count > 1]:
        raise UndertowError(f"There is more than one {what} for {', '.join(map(repr, repeated[:5]))}. Keep one.")
    return dict(entries)


def labels_from(words: Sequence[str]) -> Sequence[Any]:
    """Files hold every label as text, but a node whose labels all spell integers means those."""
    return [*map(int, words)] if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", word) for word in words) else words


def shape_of(name: str, parents: Sequence[str], labels: Mapping[str, Sized]) -> Shape:
    """The shape of the table of a node with these parents, given every node's labels."""
    if unknown := [parent for parent in parents if parent not in labels]:
        raise UndertowError(f"Its parent {unknown[0]!r} is not a node. Add it, or correct the name.")
    if len(parents) > MAX_PARENTS:
        raise TooLarge(f"It has more than {MAX_PARENTS} parents, which is the limit.")
    if not len(labels[name]):
        raise UndertowError("It has no states. List them.")
    return tuple(len(labels[each]) for each in (*parents, name))


def nodes_from(
    labels: Mapping[str, Sequence[Any]],
    parents: Mapping[str, Sequence[str]],
    probabilities: Callable[[str, Shape], ArrayLike],
    limit: float = MAX_ENTRIES,
) -> dict[str, Node]:
    """The nodes of a network. `probabilities(name, shape)` gives a table's entries, with the node running fastest.

    Every shape is checked before any table is built, since a few lines of a file can declare a vast one.
    """
    for name in parents.keys() - labels.keys():
        raise UndertowError(f"There is a table for {name!r}, but no such node. Add it, or correct the name.")
    shapes, nodes = {}, {}
    for name in labels:
        with naming(f"Node {name!r}"):
            if name not in parents:
                raise UndertowError("It has no table. Add one, or check that the file is whole.")
            by_name(zip(parents[name], parents[name], strict=True), "arc")
            shapes[name] = shape_of(name, parents[name], labels)
    if sum(map(math.prod, shapes.values())) > limit:
        raise TooLarge(f"Its tables have more than {limit:,} entries, which is the limit.")
    for name, shape in shapes.items():
        with naming(f"Node {name!r}"):
            nodes[name] = Node(categorical(name, parents[name], probabilities(name, shape), labels), parents[name])
    return nodes


def numbers_from(entries: ArrayLike) -> Floats:
    try:
        return np.array(entries, np.float64)
    except ValueError as error:
        raise UndertowError(f"Its table must hold only numbers ({error!s:.80}).") from None


def shaped(entries: ArrayLike, shape: Shape) -> Floats:
    numbers, needed = numbers_from(entries), math.prod(shape)
    if numbers.size != needed:
        raise UndertowError(f"Its table has {numbers.size:,} numbers, but its states and parents need {needed:,}.")
    return numbers.reshape(shape)


def normalised(weights: Floats) -> Floats:
    """Rows divided by their sums. One whose sum is not positive is left as it is, for `categorical` to name."""
    with np.errstate(all="ignore"):
        totals = weights.sum(axis=-1, keepdims=True)
        if (np.abs(totals - 1) <= 1e-14).all():  # which keeps saving and loading lossless
            return weights
        return weights / np.where(totals > 0, totals, 1)


def categorical(name: str, parents: Sequence[str], entries: ArrayLike, labels: Mapping[str, Any]) -> Categorical:
    """A node's distribution, given every node's labels."""
    probs = shaped(entries, shape_of(name, parents, labels))
    probs = np.where((probs < 0) & (probs > -1e-12), 0, probs)  # as in 1 minus the rest
    with np.errstate(all="ignore"):
        totals = probs.sum(axis=-1, keepdims=True)
    if (wrong := ~(np.abs(totals - 1) <= ROUNDING)).any():
        at = np.argwhere(wrong)[0]
        given = "".join(f" for {parent}={labels[parent][k]}" for parent, k in zip(parents, at, strict=False))
        raise UndertowError(f"Its probabilities{given} sum to {totals[*at]:g}. Fill in or correct them.")
    return Categorical(normalised(probs), labels[name])


def model_from(nodes: Mapping[str, Node], fold: bool) -> Network:
    """The network of these nodes; with `fold`, as a template if its names give time slices."""
    if not nodes:
        raise UndertowError("It has no nodes.")
    network = StaticNetwork(nodes)
    if not fold or len(network.slices) < 2:
        return network
    try:
        return network.fold()
    except UndertowError as error:
        raise type(error)(f"{error} To keep it as a static network, use fold=False.") from None


def tabular(model: Any, form: str) -> Network:
    """The model as a network of plain tables, which is all that these formats hold."""
    network = DBN(model._network.nodes) if isinstance(model, ChainModel) else model
    if not isinstance(network, DBN | StaticNetwork):
        raise UndertowError(f"{form} holds discrete networks, not a {type(model).__name__}. Save it as .json.")
    for name, node in network.nodes.items():
        if other := [law for law in (node.distribution, *node.initials) if type(law) is not Categorical]:
            raise cannot_hold(
                form,
                f"the covariates of {name!r}"
                if other[0].moved()
                else f"the {type(other[0]).__name__} distribution of {name!r}",
            )
        if getattr(node.distribution, "unseen", None) is not None:
            raise cannot_hold(form, f"the treatment of unseen labels of {name!r}")
        if node.columns not in (None, (name,)):
            raise cannot_hold(form, f"the column name {node.columns} of {name!r}")
    return network


def tables_of(model: Any, form: str, names: str, labels: str) -> dict[str, CPT]:
    """The fewest slices that fold back into the model. The patterns say what `form` can spell."""
    network = tabular(model, form)
    for name, node in network.nodes.items():
        if not re.fullmatch(names, name):
            raise cannot_hold(form, f"the name {name!r}")
        for word, count in Counter(_cpt(node).labels).items():
            if count > 1 or not re.fullmatch(labels, word):
                raise cannot_hold(form, f"the label {word!r} of {name!r}")
    if isinstance(network, DBN):
        network = network.unroll(network._network.structure.lags + 1)
        timed = slices_of({name: node.replace(static=False) for name, node in network.nodes.items()})
        if taken := [name for members in timed for name in members.values() if network.nodes[name].static]:
            raise cannot_hold(form, f"the static node {taken[0]!r}, whose name would read as a time slice")
    return {name: _cpt(node) for name, node in network.nodes.items()}


def cannot_hold(form: str, what: str) -> UndertowError:
    return UndertowError(f"{form} cannot hold {what}. Change that, or save the model as .json.")


def _cpt(node: Any) -> CPT:
    return CPT([*map(str, node.distribution.labels)], node.parents, node.distribution.probs)


def spelled(probs: Floats, separator: str = " ") -> str:
    """Numbers with all their digits."""
    return separator.join(map(repr, probs.ravel().tolist()))
