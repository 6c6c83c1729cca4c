"""XML as a tree of elements, with no DTD, no entities, and limits on size and depth."""

import re
from itertools import count
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder, indent, tostring
from xml.parsers import expat

from undertow.errors import TooLarge, UndertowError

MAX_DEPTH = 100
MAX_ELEMENTS = 1_000_000
_DOCTYPE = re.compile(rb"<!DOCTYPE[^\[>]*+(?:\[[^\]]*+\]\s*+)?>")


def parse(content: bytes, root: str) -> Element:
    """The document, whose outermost element must be called `root`."""
    # Many tools write a DTD that only describes the format. Without it, no entity has a meaning.
    if doctype := _DOCTYPE.match(content, max(content.find(b"<!DOCTYPE"), 0)):
        content = content.replace(doctype[0], b"\n" * doctype[0].count(b"\n"), 1)
    builder, parser, depth, elements = TreeBuilder(), expat.ParserCreate(), 0, count()

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        if (depth := depth + 1) > MAX_DEPTH or next(elements) >= MAX_ELEMENTS:
            raise TooLarge(f"It is past the limit of {MAX_ELEMENTS:,} elements, nested {MAX_DEPTH} deep.")
        builder.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def refuse(*_: Any) -> None:
        raise UndertowError("It has a DOCTYPE that cannot be skipped. Remove that.")

    parser.StartElementHandler, parser.EndElementHandler, parser.StartDoctypeDeclHandler = start, end, refuse
    parser.CharacterDataHandler, parser.buffer_text = builder.data, True
    try:
        parser.Parse(content.lstrip(), True)
    except UndertowError:
        raise
    except (expat.ExpatError, LookupError, ValueError) as error:  # the last two are about its encoding
        hint = " Entities are never expanded: write the text out." * ("entity" in str(error))
        raise UndertowError(f"It is not valid XML: {error}.{hint}") from None
    if (document := builder.close()).tag != root:
        raise UndertowError(f"Its outermost element is <{document.tag:.60}>, but this format's is <{root}>.")
    return document


def texts(element: Element, tag: str) -> list[str]:
    return ["".join(child.itertext()).strip() for child in element.findall(tag)]


def words(element: Element, tag: str) -> list[str]:
    return " ".join(texts(element, tag)).split()


def add(parent: Element, tag: str, text: str | None = None, **attributes: str) -> Element:
    parent.append(child := Element(tag, attributes))
    child.text = text
    return child


def encode(root: Element) -> bytes:
    indent(root)
    return bytes(tostring(root, "UTF-8", xml_declaration=True)) + b"\n"
