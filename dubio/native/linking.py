"""Optimises a loop together with all that it calls, once.

Numba optimises each callee three times and makes machine code for it, and then does so again inside every caller.
"""

from typing import Any

from llvmlite import binding as llvm
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen

_WRAPPERS = ("_ZN7cpython", "cfunc.")  # how the names start by which Python and C call a function


class Library(JITCodeLibrary):
    """One function's LLVM, which stays as text until machine code is asked for."""

    def __init__(self, codegen: Any, name: str) -> None:
        super().__init__(codegen, name)
        self._texts: list[str] = []
        self._defined: set[str] = set()

    def add_ir_module(self, module: Any) -> None:
        self._texts.append(str(module))
        self._defined |= {function.name for function in module.functions if not function.is_declaration}

    def add_linking_library(self, library: Any) -> None:
        self._linking_libraries.append(library)

    def get_pointer_to_function(self, name: str) -> int:
        return super().get_pointer_to_function(name) if self._finalized or name in self._defined else 0

    def _reached(self, found: list[Any]) -> list[Any]:
        """It and its callees, added to `found`. One of Numba's own libraries already holds its callees."""
        found.append(self)
        for library in self._linking_libraries:
            if library not in found:
                library._reached(found) if isinstance(library, Library) else found.append(library)
        return found

    def finalize(self) -> None:
        self._codegen._check_llvm_bugs()
        whole, libraries = self._final_module, self._reached([])
        for library in libraries:
            self._reload_init.update(library._reload_init)
            for piece in map(llvm.parse_assembly, getattr(library, "_texts", ())):
                for function in piece.functions:  # Numba repeats some helpers in each module that needs them
                    if function.linkage == llvm.Linkage.external and not function.is_declaration:
                        function.linkage = llvm.Linkage.weak_odr
                whole.link_in(piece)
        for library in libraries:  # last, since the linker takes from these only what is already called
            if not isinstance(library, Library):
                whole.link_in(library._get_module_for_linking(), preserve=True)
        # Private copies lose their unused arguments. They also make fresh code the same as cached code, which could
        # otherwise call a callee that was optimised in another caller, and adds up in another order.
        exported = {name for name in self._defined if name.startswith(_WRAPPERS)} or self._defined
        for function in whole.functions:
            if not function.is_declaration:
                function.linkage = llvm.Linkage.external if function.name in exported else llvm.Linkage.internal
        whole.verify()
        self._optimize_final_module()
        self._finalize_final_module()

    def _optimize_final_module(self) -> None:
        full, builder = self._codegen._module_pass_manager()
        first = llvm.create_new_module_pass_manager()
        first.add_sroa_pass()
        first.add_simplify_cfg_pass()
        first.add_instruction_combine_pass()
        first.add_refprune_pass()  # a reference count left in a loop would keep it from being vectorised
        first.run(self._final_module, builder)
        full.run(self._final_module, builder)


class Codegen(JITCPUCodegen):
    """Makes such libraries, and loads them into the engine of Numba's own generator."""

    _library_class = Library

    def __init__(self, shared: Any) -> None:
        self.__dict__.update(vars(shared))

    def set_env(self, name: str, environment: Any) -> None:
        if self._engine.is_symbol_defined(name):  # a callee is not loaded
            super().set_env(name, environment)
