"""From a model and data to a posterior: exactly, by approximation or by sampling."""

from dubio.core.dispatch import fits
from dubio.core.distributions.predictive import ClassPredictive, GaussianMixture
from dubio.core.protocols import Belief, Data, Method
from dubio.inference import _algorithms  # noqa: F401
from dubio.inference.approximations.moment_matching import MomentMatching
from dubio.inference.approximations.pathfinder import Pathfinder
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
from dubio.inference.contract import check_method, check_model
from dubio.inference.exact import Exact
from dubio.inference.fitting import fit
from dubio.inference.gp.drawing import ExactDraws, joint, prior
from dubio.inference.gp.selection import compare_kernels, cross_validate
from dubio.inference.likelihoods.variational import Variational
from dubio.inference.networks.dropout import Dropout
from dubio.inference.networks.ensemble import Ensemble
from dubio.inference.networks.swag import SWAG
from dubio.inference.programs.log_density import log_density
from dubio.inference.programs.trace import Trace
from dubio.inference.samplers.custom import Sampler
from dubio.inference.samplers.gibbs import Gibbs
from dubio.inference.samplers.metropolis import MALA, MetropolisHastings
from dubio.inference.samplers.nuts import NUTS
from dubio.inference.samplers.sgld import SGLD
from dubio.inference.sampling import compare, prior_predictive, sample
from dubio.inference.self_consistency import simulation_based_calibration
from dubio.inference.state_space import (
    ExtendedKalmanFilter,
    KalmanFilter,
    ParticleFilter,
    UnscentedKalmanFilter,
    extended_kalman_filter,
    extended_kalman_smoother,
    hmm_filter,
    hmm_smoother,
    kalman_filter,
    kalman_gains,
    kalman_smoother,
    maximum_likelihood,
    particle_filter,
    steady_state,
    unscented_kalman_filter,
    unscented_kalman_smoother,
    viterbi,
)

__all__ = [
    "MALA",
    "MAP",
    "NUTS",
    "SGLD",
    "SVI",
    "SWAG",
    "Belief",
    "Binning",
    "ClassPredictive",
    "Conformal",
    "Data",
    "Dropout",
    "Ensemble",
    "Exact",
    "ExactDraws",
    "ExtendedKalmanFilter",
    "GaussianMixture",
    "Gibbs",
    "Isotonic",
    "KalmanFilter",
    "Laplace",
    "Method",
    "MetropolisHastings",
    "MomentMatching",
    "ParticleFilter",
    "Pathfinder",
    "RobbinsMonro",
    "Sampler",
    "Stacking",
    "Temperature",
    "Trace",
    "UnscentedKalmanFilter",
    "VarianceScaling",
    "Variational",
    "calibrate",
    "check_method",
    "check_model",
    "compare",
    "compare_kernels",
    "cross_validate",
    "extended_kalman_filter",
    "extended_kalman_smoother",
    "fit",
    "fits",
    "hmm_filter",
    "hmm_smoother",
    "hoeffding_sample_size",
    "joint",
    "kalman_filter",
    "kalman_gains",
    "kalman_smoother",
    "log_density",
    "maximum_likelihood",
    "particle_filter",
    "prior",
    "prior_predictive",
    "reliability",
    "sample",
    "score",
    "simulation_based_calibration",
    "steady_state",
    "unscented_kalman_filter",
    "unscented_kalman_smoother",
    "viterbi",
]
