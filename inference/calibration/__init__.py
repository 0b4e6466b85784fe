"""How good predictions are on held-out rows, and corrections for those whose confidence is off."""

from dubio.inference.calibration.calibrating import calibrate
from dubio.inference.calibration.classes import Binning, Temperature
from dubio.inference.calibration.diagrams import reliability
from dubio.inference.calibration.isotonic import Isotonic
from dubio.inference.calibration.residuals import Conformal, VarianceScaling
from dubio.inference.calibration.scores import score

__all__ = ["Binning", "Conformal", "Isotonic", "Temperature", "VarianceScaling", "calibrate", "reliability", "score"]
