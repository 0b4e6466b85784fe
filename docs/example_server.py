"""Imports the libraries once, and then runs `examples.py` in a forked child for each folder named on standard input.

Importing takes longer than most pages' examples do. It answers each folder with the child's exit status.
"""

import os
import sys
import traceback
from importlib import import_module
from pathlib import Path
from types import ModuleType


def run_as_main(folder: str) -> int:
    os.chdir(folder)
    sys.path[0] = ""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
    main = sys.modules["__main__"] = ModuleType("__main__")
    try:
        exec(compile(Path("examples.py").read_text("utf-8"), "<string>", "exec"), vars(main))
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


if __name__ == "__main__":
    for library in ("dubio.agents", "dubio.estimators", "dubio.experiments", "matplotlib.pyplot"):
        import_module(library)
    while folder := sys.stdin.readline().rstrip("\n"):
        if (child := os.fork()) == 0:
            os._exit(run_as_main(folder))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
