"""Seeded linear-Gaussian models, and the same jobs in each rival as its expert would run them."""

import numpy as np

import undertow as ut


def random_model(states, outputs, rng):
    """Slowly decaying dense dynamics, seen through independent noises."""
    F, root = rng.normal(size=(2, states, states))
    F *= 0.95 / np.abs(np.linalg.eigvals(F)).max()
    Q, H = 0.1 * (root @ root.T / states + 0.1 * np.eye(states)), rng.normal(size=(outputs, states))
    return ut.LinearGaussian(F, Q, H, rng.uniform(0.5, 1.5, outputs), np.zeros(states), 1)


def simulate(model, sequences, rows, rng, gaps=0.0):
    """(sequences, rows, outputs). Gaps are whole rows, which is all that simdkalman takes."""
    y = model.sample(rows, draws=sequences, rng=rng)["observation"].reshape(sequences, rows, -1)
    y[rng.random((sequences, rows)) < gaps] = np.nan
    return y


def statsmodels_smoothers(model, y, covariances=True):
    """The low-level smoother of each sequence, built once and asked for states and their covariances only."""
    from statsmodels.tsa.statespace import kalman_smoother as ks
    from statsmodels.tsa.statespace.simulation_smoother import SimulationSmoother

    (p, n), smoothers = model.observation.shape, []
    for sequence in y:
        smoother = SimulationSmoother(p, n, smoother_output=ks.SMOOTHER_STATE | ks.SMOOTHER_STATE_COV * covariances)
        smoother.bind(np.ascontiguousarray(sequence))
        smoother["transition"], smoother["state_cov"] = model.transition, model.transition_cov
        smoother["design"], smoother["obs_cov"] = model.observation, model.observation_cov
        smoother["selection"] = np.eye(n)
        smoother.initialize_known(model.initial_mean.copy(), model.initial_cov.copy())
        smoothers.append(smoother)
    return smoothers


def statsmodels_job(model, y, verb="smooth"):
    smoothers = statsmodels_smoothers(model, y)
    if verb == "score":
        return lambda: sum(smoother.loglike() for smoother in smoothers)
    if verb == "filter":
        return lambda: [(r.filtered_state.T, r.filtered_state_cov.T) for r in (s.filter() for s in smoothers)]
    return lambda: [(r.smoothed_state.T, r.smoothed_state_cov.T) for r in (s.smooth() for s in smoothers)]


def simdkalman_job(model, y):
    import simdkalman

    rival = simdkalman.KalmanFilter(model.transition, model.transition_cov, model.observation, model.observation_cov)

    def job():
        states = rival.smooth(y, model.initial_mean, model.initial_cov, observations=False).states
        return [(states.mean, states.cov)]

    return job


def _dynamax(model):
    import jax

    jax.config.update("jax_enable_x64", True)
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    rival = LinearGaussianSSM(*model.observation.shape[::-1], has_dynamics_bias=False, has_emissions_bias=False)
    names = {
        "initial_mean": "initial_mean",
        "initial_covariance": "initial_cov",
        "dynamics_weights": "transition",
        "dynamics_covariance": "transition_cov",
        "emission_weights": "observation",
        "emission_covariance": "observation_cov",
    }
    arrays = {theirs: jax.numpy.asarray(getattr(model, ours)) for theirs, ours in names.items()}
    return jax, rival, *rival.initialize(jax.random.PRNGKey(0), **arrays)


def dynamax_job(model, y, verb="smooth"):
    """Jitted, on data that lie on the device. It has no missing values, so a gap is a row with a zero H."""
    jax, rival, params, _ = _dynamax(model)
    gaps = np.isnan(y).any()

    def one(values):
        own = params
        if gaps:
            weights = params.emissions.weights * ~jax.numpy.isnan(values[:, :1, None])
            own = params._replace(emissions=params.emissions._replace(weights=weights))
        values = jax.numpy.nan_to_num(values) if gaps else values
        found = rival.smoother(own, values) if verb == "smooth" else rival.filter(own, values)
        return getattr(found, f"{verb}ed_means"), getattr(found, f"{verb}ed_covariances")

    function, data = (jax.jit(one if len(y) == 1 else jax.vmap(one)), jax.numpy.asarray(y[0] if len(y) == 1 else y))
    return lambda: [jax.block_until_ready(function(data))]


def dynamax_em(model, y, iterations):
    """All iterations in one jitted loop. Gives the arguments of the fitted model."""
    jax, rival, params, properties = _dynamax(model)

    def step(params, data):
        statistics = jax.vmap(lambda values: rival.e_step(params, values)[0])(data)
        new = rival.m_step(params, properties, statistics, None)[0]
        start = new.initial._replace(cov=params.initial.cov)  # its update goes negative on several sequences
        # Left to itself, rounding makes its covariances ever less symmetric, and ends in NaN.
        return type(new)(*(part._replace(cov=(part.cov + part.cov.T) / 2) for part in (start, *new[1:])))

    function = jax.jit(lambda data: jax.lax.fori_loop(1, iterations, lambda _, p: step(p, data), step(params, data)))
    data = jax.numpy.asarray(y)

    def job():
        start, moves, sensors = jax.block_until_ready(function(data))
        return moves.weights, moves.cov, sensors.weights, sensors.cov, start.mean, start.cov

    return job


def pykalman_em(model, y, iterations):
    from pykalman import KalmanFilter

    names = {
        "transition_matrices": model.transition,
        "transition_covariance": model.transition_cov,
        "observation_matrices": model.observation,
        "observation_covariance": model.observation_cov,
        "initial_state_mean": model.initial_mean,
    }

    def job():
        rival = KalmanFilter(**names, initial_state_covariance=model.initial_cov, em_vars=list(names))
        rival.em(y[0], n_iter=iterations)
        return *(getattr(rival, name) for name in names), model.initial_cov

    return job
