"""What the fit of a mixture of HMMs adds to that of one HMM."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from undertow.algorithms.discrete.structure import MAIN, Key
from undertow.core.model import STATE
from undertow.distributions.stacking import part
from undertow.learning.constraints import Path
from undertow.learning.summary import Findings
from undertow.models.hmm import mixture_printing
from undertow.models.hmm.learning import HMMLearner, StationaryLearner, with_laws
from undertow.models.hmm.mixture import MixtureHMM
from undertow.models.hmm.model import HMM
from undertow.models.network.learning.learner import Laws
from undertow.results.report import Table


class MixtureLearner(HMMLearner):
    """Each law but the shares has a first axis over the groups."""

    template: MixtureHMM

    @property
    def _hmm(self) -> HMM:
        return cast(HMM, self.template.hmms[0])

    @property
    def _shares(self) -> Key:
        return self.template._hidden[0], MAIN

    @property
    def screens(self) -> int:
        return min(len(self.template.hmms), 4)

    def path(self, key: Key) -> Path | None:
        return ("shares",) if key == self._shares else super().path(key)

    def rebuilt(self, laws: Laws) -> MixtureHMM:
        hmms = [
            with_laws(hmm, {key: part(laws[key], laws[key].shape, at) for key in hmm._network.laws})
            for at, hmm in enumerate(self.template.hmms)
        ]
        return MixtureHMM(laws[self._shares].probs, hmms, self.template.labels)

    def canonical(self, parameters: Laws) -> Laws:
        """The largest group first, and each group's states in rising order of what they emit."""
        laws = parameters.copy()
        if STATE in self.sortable:
            emitted = next(key for key in self.estimators if key[0] in self.template._emitted)
            for group, levels in enumerate(self._levels(emitted, laws[emitted])):
                self._reorder(ordered := laws.copy(), STATE, np.argsort(levels, kind="stable"))
                for key, each in self.estimators.items():
                    if key != self._shares:
                        values = [value.copy() for value in each.values(laws[key])]
                        for value, new in zip(values, each.values(ordered[key]), strict=True):
                            value[group] = new[group]
                        laws[key] = each.build(laws[key], values)
        if (node := self._shares[0]) in self.sortable:
            sizes = self.estimators[self._shares].values(laws[self._shares])[0]
            self._reorder(laws, node, np.argsort(-sizes, kind="stable"))
        return self.completed(laws)

    def tables(self, parameters: Laws, findings: Findings) -> Iterator[Table]:
        model, posterior = self.model(parameters), findings.smooth(joint=True)
        return mixture_printing.tables(model, self.by_law(findings), posterior, self.held(parameters))


class StationaryMixtureLearner(MixtureLearner, StationaryLearner):
    """Each group starts from the stationary law of its own chain."""


# By what would fit one HMM.
LEARNERS: dict[type[HMMLearner], type[HMMLearner]] = {
    HMMLearner: MixtureLearner,
    StationaryLearner: StationaryMixtureLearner,
}
