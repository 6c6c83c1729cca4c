"""XMLBIF 0.3. pyAgrum would round the numbers to six digits and write labels unescaped."""

from typing import Any
from xml.etree.ElementTree import Element

from undertow.errors import UndertowError
from undertow.io.networks import markup
from undertow.io.networks.markup import add, texts, words
from undertow.io.networks.tables import Table, each_once, labels_from, model_from, spelled, tables_of

# Readers strip spaces from the ends, and XML has no way to write most control characters.
_TEXT = r"(?!\s)[^\x00-\x1f\ud800-\udfff\ufffe\uffff]+(?<!\s)"


def read(content: bytes, fold: bool) -> Any:
    document = markup.parse(content, "BIF")
    if len(document.findall("NETWORK")) != 1:
        raise UndertowError("It must hold exactly one <NETWORK>.")
    found = [(" ".join(texts(each, "FOR")), each) for each in document.iter() if each.find("FOR") is not None]
    each_once((name for name, _ in found), "table")
    definitions, tables = dict(found), []
    for variable in document.iter("VARIABLE"):
        name = " ".join(texts(variable, "NAME"))
        if (kind := variable.get("TYPE", "nature")) != "nature":
            raise UndertowError(f"{name!r} is a {kind} node, but only chance nodes can be read. Remove it.")
        if name not in definitions:
            raise UndertowError(f"Node {name!r} has no table. Add its <DEFINITION>.")
        given, probs = texts(definitions[name], "GIVEN"), words(definitions[name], "TABLE")
        tables.append(Table(name, labels_from(texts(variable, "OUTCOME")), given, probs))
    for name in definitions.keys() - {table.name for table in tables}:
        raise UndertowError(f"There is a table for {name!r}, but no such node. Add its <VARIABLE>.")
    return model_from(tables, fold)


def encode(model: Any) -> bytes:
    tables, root = tables_of(model, "XMLBIF", _TEXT, _TEXT), Element("BIF", VERSION="0.3")
    network = add(root, "NETWORK")
    add(network, "NAME", "network")
    for table in tables:
        add(variable := add(network, "VARIABLE", TYPE="nature"), "NAME", table.name)
        for label in table.labels:
            add(variable, "OUTCOME", label)
    for table in tables:
        add(definition := add(network, "DEFINITION"), "FOR", table.name)
        for parent in table.parents:
            add(definition, "GIVEN", parent)
        add(definition, "TABLE", spelled(table.probs))
    return markup.encode(root)
