"""Errors about the user's input. Each message says what is wrong, where, and what to do."""


class UndertowError(ValueError):
    """The model, the data or an argument cannot be used as given."""


class ImpossibleEvidence(UndertowError):
    """The data have probability zero under the model, so there is no posterior."""


class TooLarge(UndertowError):
    """The job is past a stated limit, or would not fit in memory."""
