import os

import pytest
import torch
from threadpoolctl import threadpool_limits

from dubio.core.progress import note


@pytest.fixture(autouse=True, scope="session")
def _one_thread_for_each_worker():
    if "PYTEST_XDIST_WORKER" in os.environ:
        import scipy.linalg  # noqa: F401

        torch.set_num_threads(1)
        threadpool_limits(1)


@pytest.fixture(autouse=True)
def _notes_are_shown_again():
    note.cache_clear()
