"""A campaign's matrices are small, and on those the idle threads of torch and of BLAS only get in each other's way."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dubio.inference.programs.threads import single_threaded_blas

_SMALL = 500  # results


@contextmanager
def threads_for(results: int) -> Iterator[None]:
    if results > _SMALL:
        yield
        return
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded before its threads can be limited)

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with single_threaded_blas():
            yield
    finally:
        torch.set_num_threads(before)
