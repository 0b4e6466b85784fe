"""Builds the Stan programs in `stan/`, with the flags that its experts use for speed, and prepares their data."""

import os
import shutil
import subprocess
from pathlib import Path

import cmdstanpy
import numpy as np

from benchmarks.posteriors.data import Data

# Link-time optimisation, a part of STAN_CPP_OPTIMS, is left off: it would recompile the whole sampler for each model.
MAKE_LOCAL = """
PRECOMPILED_HEADERS=true
STAN_CPP_OPTIMS=true
STAN_NO_RANGE_CHECKS=true
CXXFLAGS_FLTO=
CXXFLAGS+=-march=native -mtune=native
STANCFLAGS+=--O1
"""


def _cmdstan(cache: Path) -> Path:
    """A copy of CmdStan with our flags. Its sampler is rebuilt too, because Eigen's alignment depends on them."""
    copy = cache / "cmdstan"
    if not copy.exists():
        partial = shutil.copytree(cmdstanpy.cmdstan_path(), cache / "cmdstan.partial", dirs_exist_ok=True)
        for built in partial.glob("src/cmdstan/main*.[od]"):
            built.unlink()
        with (partial / "make" / "local").open("a") as local:
            local.write(MAKE_LOCAL)
        partial.rename(copy)
    return copy


def build(name: str, cache: Path) -> cmdstanpy.CmdStanModel:
    """The compiled model. It is compiled again only when its text changes."""
    text = (Path(__file__).parent / "stan" / f"{name}.stan").read_text(encoding="utf-8")
    cmdstan, source = _cmdstan(cache), cache / "stan" / f"{name}.stan"
    executable = source.with_suffix("")
    if not (executable.exists() and source.read_text(encoding="utf-8") == text):
        source.parent.mkdir(exist_ok=True)
        executable.unlink(missing_ok=True)
        source.write_text(text, encoding="utf-8")
        subprocess.run(["make", os.fspath(executable)], cwd=cmdstan, stdout=subprocess.DEVNULL, check=True)
    return cmdstanpy.CmdStanModel(exe_file=executable)


def arguments(data: Data) -> Data:
    """With the sizes that Stan must be told, and with whole numbers as integers, which Stan also takes for reals."""
    arrays = [value for value in data.values() if np.ndim(value)]
    whole = {key: np.asarray(value).astype(int) for key, value in data.items() if np.all(np.mod(value, 1) == 0)}
    return data | whole | {"N": len(arrays[0]), "K": arrays[0].shape[-1]}
