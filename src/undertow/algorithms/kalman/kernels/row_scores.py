"""Each row's share of the log-likelihood. Until δ is folded in, that takes the regression's solution on every row."""

from undertow.algorithms.kalman.kernels import augmented, least_squares
from undertow.algorithms.kalman.kernels.layout import Job, square
from undertow.algorithms.kalman.kernels.on_demand import on_demand


@on_demand
def keep_solution(job: Job, row: int, t: int) -> None:
    """Leave for the means the log determinant, and the matrix that turns z into what δ cannot explain."""
    least_squares.solve(job)
    solution = least_squares.solution_at(job, least_squares.regression_of(job).solution)
    job.covariances[row] = solution.scalars[least_squares.LOG_DETERMINANT]
    kept, rotation = square(job, augmented.gain_at(job, t)), square(job, solution.rotation)
    for k in range(job.states):
        for i in range(job.states):
            kept[k, i] = solution.unused[k] * rotation[k, i]


@on_demand
def write_scores(job: Job, row: int, t: int, lanes: int, is_augmented: bool) -> None:
    """Move what each member has scored since the last row to its place among the means."""
    regression = least_squares.regression_of(job)
    for lane in range(lanes):
        if is_augmented:
            share, kept = -job.covariances[row], square(job, augmented.gain_at(job, t))
            for k in range(job.states):
                residual = 0.0
                for i in range(job.states):
                    residual += kept[k, i] * regression.z[i * lanes + lane]
                share -= 0.5 * residual * residual
            job.work.terms[lane] += share - regression.counted[lane]
            regression.counted[lane] = share
        job.means[job.firsts[lane] + t], job.work.terms[lane] = job.work.terms[lane], 0.0
