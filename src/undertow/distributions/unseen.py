"""Labels that training never saw.

Each is read as a *class*, which is a label like any other. If the class of all of them is "UNK", then "UNK:a:ing" is
that of lower-case words that end in "ing", "UNK:A:" that of words with a capital first, "UNK:-:" that of others with a
hyphen, and "UNK:0:" that of any with a digit. The labels that were seen only once stand for those never seen, as in
Good-Turing estimation, and tell how often each state gives each class. An ending leans on its shorter ending.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from undertow.arrays import Floats
from undertow.data.names import as_number

_LONGEST_ENDING = 4
_FEWEST = 4  # the labels, each seen once, that give an ending a class of its own
_LEANING = 3.0  # how many of them weigh as much as the shorter ending


def classes_of(value: Hashable, unseen: str) -> Iterator[str]:
    """Those that a value could have, narrowest first."""
    text = str(value)
    kind = "0" if any(map(str.isdigit, text)) else "A" if text[:1].isupper() else "-" if "-" in text else "a"
    for length in range(min(_LONGEST_ENDING, len(text) - 1) * (kind != "0"), -1, -1):
        yield f"{unseen}:{kind}:{text[len(text) - length :].lower()}"
    yield unseen


def position(value: Hashable, places: Mapping[Hashable, int], unseen: str) -> int:
    """Of the label that a value is read as: itself, itself as text or a number, or its class."""
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    tries = value, text, as_number(value), *classes_of(text, unseen)
    return next(places[label] for label in tries if label in places)


def with_classes(
    probs: Floats, labels: Sequence[Hashable], counts: Floats, unseen: str
) -> tuple[Floats, list[Hashable]]:
    """A table and its labels with classes added, from the expected `counts` of each label in each state."""
    shape, counts = probs.shape[:-1], counts.reshape(-1, len(labels))
    totals, rows = counts.sum(axis=0), counts.sum(axis=1)
    once = {at: list(classes_of(labels[at], unseen)) for at in np.flatnonzero((totals > 0) & (totals < 1.5)).tolist()}
    sizes, taken = Counter(name for names in once.values() for name in names), set(labels)
    # No state is ruled out, so even a corpus without a rare label can read a new one.
    sums, members = {unseen: (rows + 1) / (rows + 1).sum()}, Counter([unseen])
    wider: dict[str, str] = {}
    for at, names in once.items():
        kept = [name for name in names if name == unseen or (sizes[name] >= _FEWEST and name not in taken)]
        members[kept[0]] += 1
        wider |= pairwise(kept)
        for name in kept:
            sums[name] = sums.get(name, 0) + counts[:, at]
    shares = {unseen: sums[unseen] / sums[unseen].sum()}
    for name in sorted(wider, key=lambda name: (len(name), name)):
        shares[name] = (sums[name] + _LEANING * shares[wider[name]]) / (sums[name].sum() + _LEANING)
    added = np.transpose([share * (members[name] + 0.5) for name, share in shares.items()])
    added /= (rows + 1 + added.sum(axis=1))[:, None]
    table = np.hstack([probs.reshape(counts.shape) * (1 - added.sum(axis=1, keepdims=True)), added])
    return table.reshape(*shape, -1), [*labels, *shares]
