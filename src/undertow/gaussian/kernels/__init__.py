"""The Kalman filter and smoother, compiled.

    x[t] = F x[t-1] + c + N(0, Q)        y[t] = H x[t] + d + N(0, R)

The cells of a row are taken one at a time, so nothing is inverted but their variances. A cell has a row h of
H, a gain K and a weight 1/f, where f is the variance of its error. The smoother (Bryson and Frazier; de Jong)
carries the score r and its variance N backwards, and turns a filtered mean m and covariance P into m + P r
and P - P N P.

`covariances` never looks at a value, so it runs once for all sequences with the same gaps, and `means` follows
it for each. `vague` adds what a diffuse start needs, `gaps` what a long gap needs, `moments` what learning
needs, and `sweep` runs them all.
"""
