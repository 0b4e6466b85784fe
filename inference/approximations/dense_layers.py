"""Large dense layers are quicker in torch's own threaded float32 kernels, or on a GPU, than in generated code."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

LARGE = 3 * 10**7  # multiplications in one run, beyond which that outweighs running the rest in Python
_WORTH_MOVING = 10**6
_UNFOLDING = 4  # by how much more a convolution costs in generated code, which copies out its windows
_PRODUCTS = (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.__matmul__)
_CONVOLUTIONS = tuple(getattr(torch, f"conv{kind}{rank}d") for kind in ("", "_transpose") for rank in (1, 2, 3))


def _multiplications(func: Any, args: Any) -> int:
    if func is torch.nn.functional.linear and len(args) > 1:
        return int(args[0].numel() * len(args[1]))
    if func in _PRODUCTS and len(args) > 1:
        return int(args[0].numel() * args[1].shape[-1]) if args[1].ndim > 1 else 0
    if func in _CONVOLUTIONS and len(args) > 1:
        return _UNFOLDING * int(args[0].numel() // args[0].shape[1 - args[1].ndim] * args[1].numel())
    return 0


class DenseLayers(TorchFunctionMode):
    """Counts their multiplications. Given a `device`, it runs the large ones there in `dtype`; all else stays put."""

    def __init__(self, device: torch.device | None = None, dtype: torch.dtype = torch.float64) -> None:
        super().__init__()
        self.multiplications, self._device, self._dtype = 0, device, dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        count = _multiplications(func, args)
        self.multiplications += count
        if self._device is None or count < _WORTH_MOVING or not args[0].is_floating_point():
            return func(*args, **(kwargs or {}))
        options = {key: self._moved(value) for key, value in (kwargs or {}).items()}
        return func(*map(self._moved, args), **options).to(args[0].device, args[0].dtype)

    def _moved(self, value: Any) -> Any:
        return value.to(self._device, self._dtype) if isinstance(value, Tensor) else value
