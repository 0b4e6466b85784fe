from dubio.agents.optimization.acquisitions import Acquisition, AcquisitionContext
from dubio.agents.optimization.from_botorch import FromBoTorch
from dubio.agents.optimization.surrogates.adapter import to_botorch

__all__ = ["Acquisition", "AcquisitionContext", "FromBoTorch", "to_botorch"]
