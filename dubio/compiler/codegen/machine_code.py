"""From LLVM assembly to an object file. It imports only llvmlite, so that it also starts quickly as a script."""

import json
import sys
from typing import Any

import llvmlite.binding as llvm


def target_machine(options: dict[str, Any]) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(**options, jit=True)


def machine_code(assembly: str, options: dict[str, Any]) -> bytes:
    machine, module = target_machine(options), llvm.parse_assembly(assembly)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # The loops are already fused and vectorised, so a few clean-up passes are enough.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
    return bytes(machine.emit_object(module))


if __name__ == "__main__":
    sys.stdout.buffer.write(machine_code(*json.load(sys.stdin)))
