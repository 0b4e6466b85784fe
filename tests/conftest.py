import os

import pytest
import torch
from threadpoolctl import threadpool_limits

from dubio.core.isolation import seeded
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


@pytest.fixture(autouse=True)
def _global_generators_are_seeded(request, monkeypatch):
    """A test that fails then does so again. Saved files hold the results of particular seeds, which cannot shift."""
    if request.path.parent.name == "saved":
        monkeypatch.delenv("SEED_SHIFT", raising=False)
    with seeded(0):
        yield
