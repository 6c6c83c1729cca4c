"""The `covariates=` of `learn`: which columns move which part of a model."""

from collections.abc import Mapping

from undertow import checks
from undertow.checks import Names
from undertow.data import Sequences
from undertow.data.covariates import columns_of, with_contrasts
from undertow.data.names import listing
from undertow.errors import UndertowError

Covariates = Names | Mapping[str, Names] | None  # those of the transitions, or a dict of them by target


class Targets:
    """Each part of a model takes the inputs that are meant for it, and `check` refuses any that are left."""

    def __init__(self, data: Sequences, covariates: Covariates) -> None:
        given = (
            covariates if isinstance(covariates, Mapping) else {"transition": () if covariates is None else covariates}
        )
        names = {target: checks.names("covariates", each) for target, each in given.items()}
        self._inputs = {target: with_contrasts(data, each) for target, each in names.items() if each}
        self._offered: dict[str, None] = {}

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that any target reads."""
        return columns_of(text for inputs in self._inputs.values() for text in inputs)

    def take(self, *targets: str) -> tuple[str, ...]:
        """The inputs under these names for one target, such as "transition", with text as contrasts."""
        self._offered |= dict.fromkeys(targets)
        return tuple(dict.fromkeys(text for target in targets for text in self._inputs.get(target, ())))

    def check(self) -> None:
        for target in self._inputs:
            if target not in self._offered:
                raise UndertowError(
                    f"covariates names the target {target!r}, but this model's are {listing(self._offered, 30)}."
                )
