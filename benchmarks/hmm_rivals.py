"""Seeded HMMs, and the same models in hmmlearn and dynamax as their experts would run them."""

import numpy as np
from hmmlearn import hmm as hmmlearn

import undertow as ut

EMISSIONS = ("categorical", "Gaussian", "diagonal 3-D", "full 3-D", "Poisson")


def random_hmm(states, emission, rng, stay=0.8):
    """A sticky chain whose neighbouring states overlap."""
    transition = stay * np.eye(states) + (1 - stay) * rng.dirichlet(np.ones(states), states)
    centres = rng.normal(size=(states, 3)) * states ** (1 / 3)
    if emission == "categorical":
        law = ut.Categorical(rng.dirichlet(np.full(12, 0.7), states))
    elif emission == "Gaussian":
        law = ut.Gaussian(2.0 * np.arange(states), rng.uniform(0.7, 1.3, states))
    elif emission == "Poisson":
        law = ut.Poisson((2 + np.arange(states) * min(1, 24 / states)) ** 2)
    elif emission == "diagonal 3-D":
        law = ut.MultivariateGaussian(centres, rng.uniform(0.5, 1.5, (states, 3)))
    else:
        roots = 0.4 * rng.normal(size=(states, 3, 3))
        law = ut.MultivariateGaussian(centres, roots @ roots.transpose(0, 2, 1) + 0.5 * np.eye(3))
    return ut.HMM(rng.dirichlet(np.ones(states)), transition, law)


def ragged(values, rng, shortest=20, longest=180):
    """`values` cut into sequences of uneven lengths."""
    ends = rng.integers(shortest, longest + 1, size=len(values) // shortest).cumsum()
    return np.split(values, ends[ends < len(values)])


def to_hmmlearn(model, **options):
    law, states = model.emission, len(model.start)
    options = {"n_components": states, "implementation": "scaling", "init_params": ""} | options
    if isinstance(law, ut.Categorical):
        rival = hmmlearn.CategoricalHMM(n_features=len(law.labels), **options)
        rival.emissionprob_ = law.probs.copy()
    elif isinstance(law, ut.Poisson):
        rival = hmmlearn.PoissonHMM(**options)
        rival.lambdas_ = law.rate[:, None].copy()
    else:
        mean, cov = law.moments()
        full = isinstance(law, ut.MultivariateGaussian) and not law.diagonal
        rival = hmmlearn.GaussianHMM(covariance_type="full" if full else "diag", covars_prior=0, **options)
        rival.n_features = mean.shape[1]
        rival.means_, rival.covars_ = mean.copy(), (cov if full else cov.diagonal(axis1=1, axis2=2)).copy()
    rival.startprob_, rival.transmat_ = model.start.copy(), model.transition.copy()
    return rival


def stacked(sequences):
    """hmmlearn's form of data."""
    values = np.concatenate(sequences)
    return values.reshape(len(values), -1), [len(sequence) for sequence in sequences]


def dynamax_job(model, sequences, verb):
    """One jitted function from data on the device to the answer. Ragged sequences are padded for vmap."""
    import jax

    jax.config.update("jax_enable_x64", True)
    import jax.numpy as jnp
    from dynamax.hidden_markov_model import inference

    law = model.emission
    start, transition = jnp.asarray(model.start), jnp.asarray(model.transition)

    def log_densities(x):
        if isinstance(law, ut.Categorical):
            return jnp.log(law.probs).T[x]
        if isinstance(law, ut.Poisson):
            return x[:, None] * np.log(law.rate) - law.rate - jax.scipy.special.gammaln(x + 1.0)[:, None]
        mean, cov = law.moments()
        x = x.reshape(len(x), 1, -1) - mean
        if isinstance(law, ut.Gaussian) or law.diagonal:
            z = x / np.sqrt(cov.diagonal(axis1=1, axis2=2))
        else:
            z = (np.linalg.inv(np.linalg.cholesky(cov)) * x[:, :, None, :]).sum(axis=-1)
        return -0.5 * ((z * z).sum(axis=-1) + np.linalg.slogdet(2 * np.pi * cov)[1])

    def one(x, present):
        logs = jnp.where(present[:, None], log_densities(x), 0.0)
        if verb == "score":
            return inference.hmm_filter(start, transition, logs).marginal_loglik
        if verb == "decode":
            return inference.hmm_posterior_mode(start, transition, logs)
        if verb == "filter":
            return inference.hmm_filter(start, transition, logs).filtered_probs
        return inference.hmm_smoother(start, transition, logs).smoothed_probs  # jit drops the rest

    lengths = np.array([len(sequence) for sequence in sequences])
    present = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros((*present.shape, *sequences[0].shape[1:]), sequences[0].dtype)
    padded[present] = np.concatenate(sequences)
    single = len(sequences) == 1
    function = jax.jit(one if single else jax.vmap(one))
    arguments = [jnp.asarray(array[0] if single else array) for array in (padded, present)]

    def rows(answer):
        answer = np.asarray(answer)
        return answer.sum() if verb == "score" else answer if single else answer[present]

    return lambda: function(*arguments).block_until_ready(), rows
