"""A function that native loops can call whether or not it is compiled."""

import ctypes
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from dubio.compiler.codegen.executable import Handle

_CALLBACK = ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_double)] * 4)


class PythonCallback(ABC):
    """A Python function from `inputs` numbers to `outputs`, which native loops call through a pointer."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self._inputs, self.outputs = inputs, outputs
        self.stop = np.zeros(1, np.int64)  # native loops return once it is set
        self.failure: BaseException | None = None
        self._callback = _CALLBACK(self._called_back)

    @property
    def compiled(self) -> bool:
        return False

    @abstractmethod
    def __call__(self, inputs: np.ndarray) -> np.ndarray: ...

    def handle(self) -> Handle:
        return ctypes.cast(self._callback, ctypes.c_void_p).value or 0, 0, 0

    def _called_back(self, inputs: Any, outputs: Any, *_: Any) -> None:
        results = np.ctypeslib.as_array(outputs, (self.outputs,))
        try:
            results[:] = self(np.ctypeslib.as_array(inputs, (self._inputs,)))
        except BaseException as error:  # an exception cannot cross native code
            results[:], self.stop[0], self.failure = np.nan, 1, self.failure or error
