"""The chances of an HMM's states as features."""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from undertow import checks
from undertow.arrays import Floats, Ints
from undertow.data import Sequences
from undertow.data.columns import Array
from undertow.errors import UndertowError
from undertow.learning import MAX_ITER
from undertow.learning.constraints import Entries, Pseudocounts
from undertow.sklearn.base import Emission, HMMEstimator, RandomState
from undertow.sklearn.reading import in_order, is_frame, key_of, named_columns, without_new_labels

_METHODS = ("filter", "predict", "smooth")


class HiddenStates(TransformerMixin, HMMEstimator):  # type: ignore[misc]
    """Learns an HMM, and turns each row into the chances of its states, by default given only the rows up to it.

    Each call begins its sequences afresh. The model's parameters come from all the rows that `fit` saw, so on those
    rows, as in `fit_transform`, later rows act on earlier features through the parameters. On new rows they do not.

    Parameters
    ----------
    states : int
    emission : a kind of distribution such as `ut.StudentT`, or a dict of them by column
        One kind serves all numeric columns. By default they are jointly normal. Text is categorical, and a label
        that `fit` did not see counts as missing. A dict reads only the columns that it names.
    method : "filter", "predict" or "smooth"
        A row's features are given the rows up to it, the rows before it, or all rows, later ones too.
    by, time : name or position of a column
        What tells the sequences of a panel apart, and what orders their rows. Without `time`, a pandas index of
        dates does, or else the order in X. Each row is one step. Features always come in the order of X.
    tied, pseudocounts, starts, max_iter
        As for `HMM.learn`. The pseudocount keeps a new sequence from being impossible.
    random_state : int, numpy.random.RandomState or None
        Draws the starting points.

    Attributes
    ----------
    model_, fit_ : HMM, Fit
        The fit is detached from its data.

    Examples
    --------
    >>> X = [[0.1], [0.3], [-0.2], [5.2], [4.9], [5.1]]
    >>> ut.sklearn.HiddenStates(states=2).fit(X).transform([[0.0], [5.0]]).round(2).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """

    def __init__(
        self,
        states: int = 3,
        *,
        emission: Emission = None,
        method: Literal["filter", "predict", "smooth"] = "filter",
        by: str | int | None = None,
        time: str | int | None = None,
        tied: Entries = (),
        pseudocounts: Pseudocounts = 1.0,
        starts: int | None = None,
        max_iter: int = MAX_ITER,
        random_state: RandomState = 0,
    ) -> None:
        self.states, self.emission, self.method, self.by, self.time = states, emission, method, by, time
        self.tied, self.pseudocounts, self.starts = tied, pseudocounts, starts
        self.max_iter, self.random_state = max_iter, random_state

    def _read(self, X: object, fitting: bool) -> tuple[Sequences, Ints]:
        rules = {"dtype": None, "ensure_all_finite": False, "ensure_min_samples": 1 + fitting}
        columns = named_columns(validate_data(self, X, reset=fitting, skip_check_array=is_frame(X), **rules))
        if fitting:
            self._names = list(columns)[: self.n_features_in_]
        # scikit-learn matches columns by position, so an array may follow a frame.
        columns = dict(zip(self._names + list(columns)[len(self._names) :], columns.values(), strict=True))
        data, rows = in_order(columns, key_of("by", self.by, columns), key_of("time", self.time, columns))
        return data if fitting else without_new_labels(data, self._labels), rows

    def fit(self, X: object, y: object = None) -> Self:
        """Learn the model from X, of shape (rows, columns), in which any cell may be missing. `y` is not used."""
        checks.choice("method", self.method, _METHODS)
        data, _ = self._read(X, fitting=True)
        self.fit_ = self._learn(data, self._choose(data)).detached(uncertainty=False)
        self.model_, self.n_iter_ = self.fit_.model, self.fit_.iterations
        return self

    def transform(self, X: object) -> Floats:
        """The (rows, states) chances."""
        check_is_fitted(self, "model_")
        data, rows = self._read(X, fitting=False)
        probs = getattr(self.model_, checks.choice("method", self.method, _METHODS))(data).probs
        features = np.empty(probs.shape)
        features[rows] = probs
        return features

    def score(self, X: object, y: object = None) -> float:
        """The mean log-likelihood of a row, given the rows before it. `y` is not used."""
        check_is_fitted(self, "model_")
        data, rows = self._read(X, fitting=False)
        return float(self.model_.log_likelihood(data)) / len(rows)

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> Array:
        """The names state_0, state_1, ... Any `input_features` must be those that `fit` saw."""
        check_is_fitted(self, "model_")
        if input_features is not None:
            if list(input_features) != list(getattr(self, "feature_names_in_", input_features)):
                raise UndertowError("input_features is not equal to feature_names_in_.")
            if len(input_features) != self.n_features_in_:
                raise UndertowError(f"input_features should have length equal to {self.n_features_in_}.")
        return np.array([f"state_{label}" for label in self.model_.labels], object)
