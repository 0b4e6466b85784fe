"""The hyperparameter search for a user's whole GPyTorch model."""

import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.isolation import exact_gpytorch
from dubio.inference.gp.hyperparameters.modules import ModuleSearch
from dubio.inference.gp.kernels.prior_process import PriorProcess
from dubio.inference.gp.kernels.priors import CustomModulePrior, FittedPrior, forward_process, forward_translation
from dubio.inference.gp.observations import TrainingRows
from dubio.models.kernels.validity import checked_gram


class CustomModuleSearch(ModuleSearch):
    """It sees the module only through `forward`: in training mode to fit, and in evaluation mode afterwards."""

    def _prepare(self, rows: TrainingRows) -> None:
        module, self._owner = self._module, f"{type(self.model).__name__}.module"
        if hasattr(module.likelihood, "second_noise"):
            module.likelihood.noise = module.likelihood.noise.double()
            self.rows = rows._replace(noise=module.likelihood.noise.detach())
        module.to(self.device)
        self._require_process()
        layers = [part for part in module.modules() if type(part).__module__.startswith("torch.nn.")]
        weights = [own for layer in layers for own in layer.parameters(recurse=False) if own.requires_grad]
        self._weights = [(own, own.detach().clone()) for own in weights]
        self.has_network = bool(self._weights)
        self._translation = forward_translation(module, rows.x[:2].to(self.device))

    @torch.no_grad()
    def _require_process(self) -> None:
        """The pass in training mode also sets the buffers that follow the data, as those of `ScaleToBounds` do."""
        module, x = self._module, self.rows.x.to(self.device)
        try:
            with exact_gpytorch():
                fitted, used = (module.train(mode).forward(x) for mode in (True, False))
                if (shape := list(used.lazy_covariance_matrix.shape)) != [len(x)] * 2 or used.mean.shape != (len(x),):
                    one = "one output, with no batch; each target gets its own fit"
                    raise InputError(f"{self._owner}: forward gives a covariance {shape}, but it must give {one}")
                covariances = [own.lazy_covariance_matrix[:8].to_dense() for own in (fitted, used)]
        except (RuntimeError, IndexError, AttributeError) as error:
            raise InputError(f"{self._owner}: forward fails on x, which has {self.inputs} columns: {error}") from error
        if not all(torch.allclose(a, b, 1e-6, 1e-7, True) for a, b in (covariances, (fitted.mean, used.mean))):
            cause = "as dropout and batch normalisation make it"
            raise InputError(f"{self._owner} is another process in training than in evaluation, {cause}")
        checked_gram(forward_process(module, None).covariance, x, self._owner)
        module.train()

    def _process(self) -> PriorProcess:
        return forward_process(self._module, self._translation, learning=True)

    def log_hyperprior(self) -> Tensor:
        # Around their starts: around zero, few rows would let the network map all points to one.
        penalty = sum((weight - start).square().sum() for weight, start in self._weights) / 2
        return super().log_hyperprior() - penalty * self.model.hyperpriors

    def _prior(self) -> FittedPrior:
        self._require_process()
        return CustomModulePrior(self.model, self.inputs, self._stored(""), self.rows.x, self.rows.y, self.seed)
