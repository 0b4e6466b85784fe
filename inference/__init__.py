"""From a model and data to a posterior: exactly, by approximation or by sampling."""

from dubio.inference.approximations.moment_matching import MomentMatching
from dubio.inference.approximations.point import MAP, Laplace
from dubio.inference.approximations.svi import SVI
from dubio.inference.auto import Stacking
from dubio.inference.averaging import RobbinsMonro, hoeffding_sample_size
from dubio.inference.calibration import (
    Binning,
    Conformal,
    Isotonic,
    Temperature,
    VarianceScaling,
    calibrate,
    reliability,
    score,
)
from dubio.inference.exact import Exact
from dubio.inference.fitting import fit
from dubio.inference.gp import sampled  # noqa: F401  (registers NUTS for Gaussian processes)
from dubio.inference.gp.drawing import ExactDraws, joint, prior
from dubio.inference.gp.selection import compare_kernels, cross_validate
from dubio.inference.networks import SWAG, Dropout
from dubio.inference.networks.ensemble import Ensemble
from dubio.inference.programs.trace import Trace
from dubio.inference.samplers.gibbs import Gibbs
from dubio.inference.samplers.metropolis import MALA, MetropolisHastings
from dubio.inference.samplers.nuts import NUTS
from dubio.inference.samplers.sgld import SGLD
from dubio.inference.sampling import prior_predictive, sample
from dubio.inference.state_space import (
    KalmanFilter,
    hmm_filter,
    hmm_smoother,
    kalman_filter,
    kalman_gains,
    kalman_smoother,
    maximum_likelihood,
    steady_state,
)

__all__ = [
    "MALA",
    "MAP",
    "NUTS",
    "SGLD",
    "SVI",
    "SWAG",
    "Binning",
    "Conformal",
    "Dropout",
    "Ensemble",
    "Exact",
    "ExactDraws",
    "Gibbs",
    "Isotonic",
    "KalmanFilter",
    "Laplace",
    "MetropolisHastings",
    "MomentMatching",
    "RobbinsMonro",
    "Stacking",
    "Temperature",
    "Trace",
    "VarianceScaling",
    "calibrate",
    "compare_kernels",
    "cross_validate",
    "fit",
    "hmm_filter",
    "hmm_smoother",
    "hoeffding_sample_size",
    "joint",
    "kalman_filter",
    "kalman_gains",
    "kalman_smoother",
    "maximum_likelihood",
    "prior",
    "prior_predictive",
    "reliability",
    "sample",
    "score",
    "steady_state",
]
