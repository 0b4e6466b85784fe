"""Shifts every seed by $SEED_SHIFT, in the test process and, through PYTHONPATH, in the processes that it starts.

Modules are patched as they are imported, because some tests check that nothing heavy is loaded.
"""

import os
import sys
from importlib.machinery import PathFinder
from numbers import Integral


def _shifted(function):
    def call(seed=None, *args, **kwargs):
        if isinstance(seed, Integral) and not isinstance(seed, bool) and seed >= 0:  # a bad seed must still be refused
            seed = int(seed) + 1_000_003 * int(os.environ.get("SEED_SHIFT", 0))
        return function(seed, *args, **kwargs)

    return call


# Every stream in dubio comes from `derive`, and the tests' own data from the others.
_SEEDED_BY = {"dubio.core.randomness": "derive", "numpy.random": "default_rng", "torch": "manual_seed"}


class _Patcher:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in _SEEDED_BY or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            setattr(module, _SEEDED_BY[name], _shifted(getattr(module, _SEEDED_BY[name])))

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _Patcher)
