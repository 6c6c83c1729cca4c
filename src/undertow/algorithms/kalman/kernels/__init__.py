"""The Kalman filter and smoother, compiled.

    x[t] = F x[t-1] + c + N(0, Q)        y[t] = H x[t] + d + N(0, R)

Covariances depend on where the gaps are but not on the values, so they are computed once for all sequences with the
same gaps, and the means follow for each. `sweep` runs these four passes, which are the place to start reading:

                 covariances                           means
    forwards     `filter_covariances`: P               `means.filter_means`: m        `predict`, `update`
    backwards    `smooth_covariances`: N               `means.smooth_means`: r        `smooth`, `back_through_...`

The observed *cells* of a row are taken one at a time, so nothing is inverted but their variances. A cell has a row h
of H, a gain K and a weight 1/f, where f is the variance of its innovation. The smoother (Bryson and Frazier; de Jong)
carries the score r and its variance N backwards, and turns m and P into m + P r and P - P N P.

Two devices keep the digits that those recursions would lose:

- `augmented` holds a diffuse or wide start δ apart, as the unknown of a regression that `least_squares` solves.
- `square_root` takes over the rows on which P would cancel: around a long gap, and where noiseless cells determine
  each other.
"""
