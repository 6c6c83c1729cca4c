"""A classifier of whole sequences, with an HMM for each class."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, check_is_fitted

from undertow.arrays import Floats
from undertow.data import Sequences
from undertow.data.columns import Array
from undertow.data.index import unused_name
from undertow.data.names import listing
from undertow.errors import UndertowError
from undertow.learning import MAX_ITER
from undertow.learning.constraints import Entries, Pseudocounts
from undertow.sklearn.base import Emission, HMMEstimator, RandomState
from undertow.sklearn.reading import INDEX, in_order, key_of, named_columns, without_new_labels


class SequenceClassifier(ClassifierMixin, HMMEstimator):  # type: ignore[misc]
    """Learns an HMM for each class, and gives a sequence the chance of each class by Bayes' rule.

    A sample is a whole sequence. X is a list of sequences of any lengths, each a frame, an array of shape (T,) or
    (T, D), or a string of symbols. It may also be an array of shape (N, T, D), or a table of shape (N, T) with a
    sequence on each row. Any cell may be missing. A class's prior is its share of the training sequences.

    Parameters
    ----------
    states : int
        Those of each class's model.
    time : name or position of a column
        What orders the rows of each sequence.
    emission, tied, pseudocounts, starts, max_iter, random_state
        As for `HiddenStates`.

    Attributes
    ----------
    classes_, class_prior_ : arrays of shape (classes,)
    models_, fits_ : lists of HMM and of Fit
        In the order of `classes_`. The fits are detached from their data.

    Examples
    --------
    >>> X, y = ["abababab", "babab", "aaaabbbb", "bbbaaa"], ["restless", "restless", "steady", "steady"]
    >>> ut.sklearn.SequenceClassifier(states=2, pseudocounts=0.1).fit(X, y).predict(["ababa", "aaaaabb"]).tolist()
    ['restless', 'steady']
    """

    def __init__(
        self,
        states: int = 3,
        *,
        emission: Emission = None,
        time: str | int | None = None,
        tied: Entries = (),
        pseudocounts: Pseudocounts = 1.0,
        starts: int | None = None,
        max_iter: int = MAX_ITER,
        random_state: RandomState = 0,
    ) -> None:
        self.states, self.emission, self.time = states, emission, time
        self.tied, self.pseudocounts, self.starts = tied, pseudocounts, starts
        self.max_iter, self.random_state = max_iter, random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def _read(self, X: object, fitting: bool) -> Sequences:
        ragged = isinstance(X, list | tuple) or (len(getattr(X, "shape", ())) == 1 and np.asarray(X).dtype.kind in "OU")
        items = X if ragged else check_array(X, dtype=None, ensure_all_finite=False, allow_nd=True)
        parts = [named_columns(item) for item in items]  # type: ignore[union-attr]
        if not parts:
            raise UndertowError("X has no sequences.")
        if fitting:
            self._names = [name for name in parts[0] if name != INDEX]
        for at, part in enumerate(parts):
            if set(part) - {INDEX} != set(self._names):
                raise UndertowError(
                    f"Sequence {at} has the columns {listing(part)}, but the first in training had "
                    f"{listing(self._names)}."
                )
            if not len(part[self._names[0]]):
                raise UndertowError(f"Sequence {at} has no rows. Leave it out.")
            if (INDEX in part) != (INDEX in parts[0]):
                raise UndertowError(
                    f"Only one of the sequences 0 and {at} has an index of dates. Give all or none one."
                )
        names = self._names + [INDEX] * (INDEX in parts[0])
        columns = {name: np.concatenate([part[name] for part in parts]) for name in names}
        time, by = key_of("time", self.time, columns), unused_name("sequence", columns)
        columns[by] = np.repeat(np.arange(len(parts)), [len(part[names[0]]) for part in parts])
        data, _ = in_order(columns, by, time)
        return data if fitting else without_new_labels(data, self._labels)

    def fit(self, X: object, y: ArrayLike) -> Self:
        """Learn the models from N sequences and their N classes."""
        data, classes = self._read(X, fitting=True), column_or_1d(y, warn=True)
        assert_all_finite(classes, input_name="y")
        check_classification_targets(classes)
        if len(classes) != data.index.count:
            raise UndertowError(f"X has {data.index.count:,} sequences, but y has {len(classes):,} classes for them.")
        self.classes_, codes, counts = np.unique(classes, return_inverse=True, return_counts=True)
        self.class_prior_, emission = counts / len(codes), self._choose(data)
        self.fits_ = [
            self._learn(data.select(codes == at), emission, f"Class {label!r}: ").detached(uncertainty=False)
            for at, label in enumerate(self.classes_.tolist())
        ]
        self.models_ = [fit.model for fit in self.fits_]
        self.n_iter_ = np.array([fit.iterations for fit in self.fits_])
        return self

    def predict_log_proba(self, X: object) -> Floats:
        """The (N, classes) logs of `predict_proba`, which keep their digits where it rounds to 0 or 1."""
        check_is_fitted(self, "models_")
        data = self._read(X, fitting=False)
        joint = np.column_stack([model.log_likelihood(data, per_sequence=True) for model in self.models_])
        for at in np.flatnonzero(np.isneginf(joint).all(axis=1))[:1]:
            raise UndertowError(f"Sequence {at} is impossible in every class. Fit with pseudocounts above 0.")
        return np.asarray(log_softmax(joint + np.log(self.class_prior_), axis=1))

    def predict_proba(self, X: object) -> Floats:
        """The (N, classes) chances of each class, in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: object) -> Array:
        """The most probable class of each sequence."""
        best = self.predict_log_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[best])
