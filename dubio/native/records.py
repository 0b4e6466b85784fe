"""Arrays, tuples and ranges are LLVM records, which Numba builds field by field only to take them apart again."""

from typing import Any

from llvmlite import ir


class RecordBuilder(ir.IRBuilder):
    """Reads a field as the very value that was put there, if that is in sight."""

    def extract_value(self, record: Any, position: Any, name: str = "") -> Any:
        while isinstance(position, int) and isinstance(record, ir.InsertValue) and len(record.indices) == 1:
            if record.indices[0] == position:
                return record.value
            record = record.aggregate
        return super().extract_value(record, position, name)

    def record(self, kind: Any, fields: list[Any]) -> Any:
        record = kind(ir.Undefined)
        for position, field in enumerate(fields):
            record = self.insert_value(record, field, position)
        return record


def drop_unread_records(function: Any) -> None:
    """Delete the steps whose record or field nothing reads, which is quicker than printing them for LLVM."""
    steps = [step for block in function.blocks for step in block.instructions]
    unread = {id(step) for step in steps if isinstance(step, ir.InsertValue | ir.ExtractValue)}
    waiting = [step for step in steps if id(step) not in unread]
    while waiting:
        step = waiting.pop()
        for operand in [value for value, _ in step.incomings] if isinstance(step, ir.PhiInstr) else step.operands:
            if id(operand) in unread:
                unread.remove(id(operand))
                waiting.append(operand)
    for block in function.blocks:
        block.instructions[:] = [step for step in block.instructions if id(step) not in unread]
