"""Warns of a learned noise that is mostly something else: far targets, or signal that the model cannot hold."""

from dubio.core.errors import listing, warn
from dubio.core.scaling import Units, far_values
from dubio.inference.gp.hyperparameters.parameters import HyperparameterSearch
from dubio.inference.gp.hyperparameters.residuals import MissedSignal

# No kernel is exactly right, so only a correlation this high, and this many standard errors beyond chance, is reported.
_CORRELATION, _EXCESS = 0.5, 2.0
_NEGLIGIBLE = 100  # times the noise floor


def warn_of_false_noise(
    search: HyperparameterSearch, noise: float, missed: MissedSignal | None, first_remedy: str = ""
) -> None:
    """`noise` is the fitted variance, and `missed` what the residuals hold."""
    if search.given is not None or noise < _NEGLIGIBLE * search.floor:
        return
    # A kernel with no scale to learn, such as a line, is as the user meant it.
    flexible = any("lengthscale" in name or "period" in name for name in search.names())
    if missed and not (flexible and missed.correlation > _CORRELATION and missed.excess > _EXCESS):
        missed = None
    y, owner = search.rows.y[:, None], type(search.model).__name__
    if search.priors.bulk_share < 1 and noise**0.5 > (1 if missed else 3) * float(Units.robust(y).scale):
        values = [f"{value:.6g}" for value in search.scaling.y.to_user(y[far_values(y)]).tolist()]
        warn(
            f"do not trust this {owner}: y has far values ({listing(values)}), which make its noise wider than the "
            'spread of all the others; correct them, transform y, or use GaussianProcess(likelihood="student_t")'
        )
    elif missed:
        columns = list(missed.columns)
        warn(
            f"this {owner} takes signal for noise: rows that are neighbours in column{'s' * (len(columns) > 1)} "
            f"{listing(columns)} of x, counted from 0, have residuals with a correlation of {missed.correlation:.2f}; "
            f"{first_remedy}give that scale a term in the kernel: kernels.Matern() + kernels.Matern(columns={columns})"
        )
