"""Hugin's NET language: a plain network, or classes with instances and temporal clones."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from undertow.arrays import Floats
from undertow.errors import TooLarge, UndertowError
from undertow.frozen import Frozen
from undertow.io.networks import tables, text
from undertow.io.networks.tables import Shape, labels_from, spelled
from undertow.io.networks.text import STRING, Block, blocks, named, unquoted, words
from undertow.models.dbn.model import DBN
from undertow.models.dbn.static_network import MAX_NODES
from undertow.models.network.nodes import Node

_COMMENT = r"%[^\n]*"
# A value is one token. Most are ignored, some are formulas, and the brackets of a table add nothing to its order.
_GRAMMAR = rf"""
start: ("net" "{{" attribute* "}}")? _element* | class+
class: "class" NAME "{{" (attribute | _element | instance | clone)* "}}"
_element: node | other_node | potential

node: "discrete"? "node" NAME _attributes
other_node: kind NAME _attributes
!kind: "continuous" "node" | "discrete"? ("decision" | "function") | "utility"
clone: "temporal" NAME ":" NAME _attributes
potential: "potential" "(" NAME ("|" NAME*)? ")" _attributes

instance: "instance" NAME ":" NAME "(" input* (";" output*)? ")" _attributes
input: NAME "=" NAME   // the name inside the instance, then the name outside
output: NAME "=" NAME  // the name outside, then the name inside

_attributes: "{{" attribute* "}}"
attribute: NAME VALUE
NAME: /[\w.-]+/
VALUE: /=(?:[^;{{}}"%]++|{STRING}|{_COMMENT})*+;/

%ignore /[\s,]+/
%ignore /{_COMMENT}/
"""
_ITEM = re.compile(rf'{_COMMENT}|({STRING}|[^\s,()"%]+)')
_MAX_DEPTH = 100
# What other tools can read back.
_PLAIN_NAME = r"(?a)(?!(?:net|node|potential|data|states|discrete|experience|class)\Z)[A-Za-z_]\w*"


@dataclass
class _Flat:
    """A network with its instances written out, by each node's full name."""

    classes: Mapping[str, Block]
    states: dict[str, list[str]] = field(default_factory=dict)
    parents: dict[str, list[str]] = field(default_factory=dict)
    potentials: dict[str, Block] = field(default_factory=dict)
    masters: dict[str, str] = field(default_factory=dict)  # a temporal clone is its master, one step earlier
    bound: list[tuple[str, list[str]]] = field(default_factory=list)  # a node, and the states an instance expects
    size: int = 0


def read(content: bytes, fold: bool) -> tables.Network:
    document = text.parse(content, _GRAMMAR, "NET")
    classes = named(document, "class", "class")
    flat = _Flat(classes)
    _add(flat, _outermost(classes) if classes else document, path=(), inputs={}, outputs={})
    for name, expected in flat.bound:
        if len(flat.states.get(name, ())) != len(expected):
            raise UndertowError(f"An instance takes {name!r} as an input, so it must be a node with states {expected}.")
    labels = {name: labels_from(states) for name, states in flat.states.items()}
    nodes = tables.nodes_from(labels, flat.parents, lambda name, shape: _probabilities(flat.potentials[name], shape))
    return _dynamic(nodes, flat.masters) if flat.masters and fold else tables.model_from(nodes, fold)


def _outermost(classes: Mapping[str, Block]) -> Block:
    used = {words(instance)[1] for block in classes.values() for instance in blocks(block, "instance")}
    unused = [name for name in classes if name not in used]
    if len(unused) != 1:
        raise UndertowError(
            f"Exactly one class must contain the others, but {len(unused)} are in no other: {unused[:5]}. "
            "Save the class that you want, with those that it uses, in a file of its own."
        )
    return classes[unused[0]]


def _add(flat: _Flat, body: Block, path: tuple[str, ...], inputs: dict[str, str], outputs: dict[str, str]) -> None:
    """Add the nodes of the instance at `path`. Its `inputs` are nodes outside it, and its `outputs` are named there."""

    def full(name: str) -> str:
        return inputs.get(name) or outputs.get(name) or ".".join([*path, name])

    flat.size += len(blocks(body, "node", "clone", "instance"))
    if len(path) > _MAX_DEPTH or (path and flat.size > MAX_NODES):
        raise TooLarge(f"Its instances are past the limit of {MAX_NODES:,} nodes, nested {_MAX_DEPTH} deep.")
    for block in blocks(body, "other_node"):
        kind = " ".join(words(blocks(block, "kind")[0])).removesuffix(" node")
        raise UndertowError(f"{words(block)[0]!r} is a {kind} node, but only discrete chance nodes can be read.")
    defined = named(body, "definition", "node", "clone")
    own = {name: _states(block) for name, block in defined.items() if block.data == "node"}
    for clone, master in map(words, blocks(body, "clone")):
        if master not in own:
            raise UndertowError(f"{clone!r} is a temporal clone of {master!r}, which is not a node of its class.")
        own[clone] = own[master]
        flat.masters[full(clone)] = full(master)
    for name in inputs.keys() - own.keys():
        raise UndertowError(f"The instance {'.'.join(path)!r} binds the input {name!r}, which its class lacks.")
    for name, states in own.items():
        if name in inputs:
            flat.bound.append((full(name), states))
        elif flat.states.setdefault(full(name), states) is not states:
            raise UndertowError(f"There is more than one definition for {full(name)!r}. Rename one.")
    for name, block in named(body, "table", "potential").items():
        if name not in inputs:  # the table of an input serves only while nothing is bound to it
            flat.parents[full(name)] = [full(parent) for parent in words(block)[1:]]
            flat.potentials[full(name)] = block
    for instance in blocks(body, "instance"):
        name, kind = words(instance)
        if kind not in flat.classes:
            raise UndertowError(f"The class {kind!r} of {name!r} is not in this file. Paste it in, above its use.")
        taken = {inner: full(outer) for inner, outer in map(words, blocks(instance, "input"))}
        given = {inner: full(outer) for outer, inner in map(words, blocks(instance, "output"))}
        _add(flat, flat.classes[kind], (*path, name), taken, given)


def _values(block: Block, attribute: str) -> Iterator[str]:
    """The text between the equals sign and the semicolon, for each time that a block sets this attribute."""
    return (value[1:-1] for name, value in map(words, blocks(block, "attribute")) if name == attribute)


def _items(block: Block, attribute: str) -> list[str]:
    return [unquoted(item) for value in _values(block, attribute) for item in _ITEM.findall(value) if item]


def _states(node: Block) -> list[str]:
    """Hugin lets labels be blank. The states are then known by their values, or else by their positions."""
    labels, values, subtype = (_items(node, attribute) for attribute in ("states", "state_values", "subtype"))
    if any(labels):
        return labels
    if subtype == ["boolean"]:
        return ["false", "true"]
    if subtype == ["interval"]:
        values = [f"{low} - {high}" for low, high in pairwise(values)]
    return values or [str(position) for position in range(len(labels))]


def _probabilities(potential: Block, shape: Shape) -> Floats:
    """Hugin takes a row as weights, which it divides by their sum. Without data, they are all equal."""
    if not (data := " ".join(_values(potential, "data"))):
        if _items(potential, "model_data"):
            raise UndertowError("Its table is given only as a formula. Have Hugin generate the table, and save again.")
        return tables.normalised(np.ones(shape))
    entries = re.sub(_COMMENT, "", data).translate(str.maketrans("(),", "   ")).split()
    return tables.normalised(tables.shaped(entries, shape))


def _dynamic(nodes: dict[str, Node], masters: Mapping[str, str]) -> DBN:
    """Row 0 is Hugin's first slice. Each clone stays as a static node: its master on the step before that row."""
    for clone, master in masters.items():
        if master in masters:
            raise UndertowError(f"{clone!r} is a clone of a temporal clone, but only lags of 1 are read.")
    for name, node in nodes.items():
        if name in masters:
            nodes[name] = node.replace(static=True)
        elif not masters.keys().isdisjoint(node.parents):
            later = [f"{masters[parent]}[t-1]" if parent in masters else parent for parent in node.parents]
            nodes[name] = Node(node.distribution, later, initial=node.distribution, initial_parents=node.parents)
    return DBN(nodes)


def encode(model: Frozen) -> bytes:
    found = tables.tables_of(model, "NET", _PLAIN_NAME, r'[^"\\\x00-\x1f\ud800-\udfff]+')
    lines = ["net", "{", "}"]
    for name, table in found.items():
        states = " ".join(f'"{label}"' for label in table.labels)
        lines += [f"node {name}", "{", f"  states = ({states});", "}"]
    for name, (_, parents, probs) in found.items():
        given = " | " * bool(parents) + " ".join(parents)
        lines += [f"potential ({name}{given})", "{", f"  data = {_nested(probs)};", "}"]
    return "\n".join([*lines, ""]).encode()


def _nested(probs: Floats) -> str:
    return "(" + (spelled(probs) if probs.ndim == 1 else "\n    ".join(map(_nested, probs))) + ")"
