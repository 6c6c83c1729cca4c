"""Hidden Markov models as scikit-learn estimators. They need the extra `sklearn`."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ImportError('ut.sklearn needs scikit-learn. From the clone, install it with: pip install ".[sklearn]"')

from undertow.sklearn.classifier import SequenceClassifier
from undertow.sklearn.transformer import HiddenStates

__all__ = ["HiddenStates", "SequenceClassifier"]
