"""Translates a function of the compiled program to a Python generator, which yields while it waits for a flag.

Scalar ops and control flow become Python; every other op becomes a call of an instruction built for it.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from . import debug_ops, scalar_ops, transfer_ops, vector_ops
from .compiler import Compiled
from .errors import UnknownOp
from .mlir import DYNAMIC, Block, Op, memref_type

Thread = Callable[..., Iterator[None]]

_BUILDERS = {
    **{f"hivm.hir.{name}": build for name, build in (vector_ops.BUILDERS | transfer_ops.BUILDERS).items()},
    "hivm.hir.debug": debug_ops.build,
    "memref.load": transfer_ops.scalar_load,
    "memref.store": transfer_ops.scalar_store,
}
_FREE = tuple(f"arith.{name}" for name in ("extsi", "extui", "index_cast", "index_castui", "trunci"))  # one register
_NO_EFFECT = (
    *("annotation.mark", "func.return", "llvm.intr.assume", "memref.assume_alignment", "memref.dealloc"),
    *(f"hivm.hir.{name}" for name in ("dcci", "free_lock_var", "set_ctrl", "set_ffts_base_addr", "set_mask_norm")),
)


@cache
def translate(compiled: Compiled, function: Op) -> Thread:
    """The generator takes a core, then the function's arguments."""
    translator = _Translator(compiled, function)
    exec(compile("\n".join(translator.lines), f"<{compiled.source.name}>", "exec"), translator.namespace)
    thread: Thread = translator.namespace["thread"]
    return thread


def _variable(value: str) -> str:
    return "v" + value[1:].replace("#", "_")


def _tuple(items: Sequence[Any]) -> str:
    return "(" + "".join(f"{item}, " for item in items) + ")"


def _pipe(op: Op, key: str) -> str:
    return repr(op.enum(key).removeprefix("PIPE_"))


class _Translator:
    def __init__(self, compiled: Compiled, function: Op) -> None:
        self.compiled = compiled
        self.namespace = dict(scalar_ops.NAMESPACE)
        self.depth = 1
        self.unbilled = 0  # instructions that the meter does not include yet
        self.loops: list[tuple[str, str]] = []  # for each enclosing `for`: its iteration number and trip count
        self.arrived = False  # whether the latest flag to be set was that of a barrier across programs
        body = function.regions[0]
        self.locks, self.workspace = body.arguments[1:3]
        self.lines = [
            f"def thread(core, {', '.join(map(_variable, body.arguments))}):",
            " yield from ()",
            " meter = core.meter",
        ]
        self.block(body, ())

    def emit(self, line: str) -> None:
        self.lines.append(" " * self.depth + line)

    def bill(self) -> None:
        if self.unbilled:
            self.emit(f"meter.instructions += {self.unbilled}")
            self.unbilled = 0

    def keep(self, value: Any) -> str:
        name = f"k{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def assign(self, targets: Sequence[str], values: Sequence[str]) -> None:
        if targets:
            self.emit(f"{_tuple(list(map(_variable, targets)))} = {_tuple(list(map(_variable, values)))}")

    def block(self, block: Block, yields_to: Sequence[str]) -> None:
        for op in block.ops:
            if op.name == "scf.yield":
                self.assign(yields_to, op.operands)
            elif op.name not in _NO_EFFECT:
                try:
                    self.op(op)
                except KeyError as error:
                    detail = "" if error.args[0] == op.name else f" with {error.args[0]}"
                    problem = f"the virtual core does not know the op {op.name}{detail}"
                    raise UnknownOp(self.compiled.source.name, self.compiled.site(op), problem) from None
        self.bill()

    def nested(self, header: str, block: Block, yields_to: Sequence[str], *first_lines: str) -> None:
        self.bill()
        self.emit(header)
        self.depth += 1
        for line in first_lines or ("pass",):
            self.emit(line)
        self.block(block, yields_to)
        self.depth -= 1

    def op(self, op: Op) -> None:
        operands = list(map(_variable, op.operands))
        site = self.keep(self.compiled.site(op))
        if op.name.startswith("scf."):
            self.control(op, operands, site)
            return
        text = self.view(op, operands, site)
        if text is None and op.name == "arith.constant":
            text = repr(scalar_ops.constant(op))
        if text is None:
            self.unbilled += op.name not in _FREE
            text = scalar_ops.expression(op, operands)
        if text is None:
            self.bill()
            text = self.instruction(op, operands, site)
        self.emit(f"{', '.join(map(_variable, op.results))} = {text}" if op.results else text)

    def control(self, op: Op, operands: list[str], site: str) -> None:
        self.unbilled += 1
        if op.name == "scf.if":
            self.nested(f"if {operands[0]}:", op.regions[0], op.results)
            self.nested("else:", op.regions[1], op.results)
        elif op.name == "scf.for":
            body, (low, high, step) = op.regions[0], operands[:3]
            index, carried = _variable(body.arguments[0]), body.arguments[1:]
            self.assign(carried, op.operands[3:])
            self.loops.append((f"({index} - {low}) // {step}", f"-(({low} - {high}) // {step})"))
            header = f"for {index} in range({low}, {high}, {step}):"
            self.nested(header, body, carried, "meter.instructions += 1", f"core.check_progress({site})")
            self.loops.pop()
            self.assign(op.results, carried)
        elif op.name == "scf.while":
            before, after = op.regions
            condition, *passed = before.ops[-1].operands
            self.assign(before.arguments, op.operands)
            test = Block(ops=before.ops[:-1])
            self.nested("while True:", test, (), "meter.instructions += 1", f"core.check_progress({site})")
            self.depth += 1
            self.assign(op.results, passed)
            self.emit(f"if not {_variable(condition)}: break")
            self.assign(after.arguments, op.results)
            self.block(after, before.arguments)
            self.depth -= 1
        else:
            raise KeyError(op.name)

    def view(self, op: Op, operands: list[str], site: str) -> str | None:
        """Ops that only describe memory. They cost nothing."""
        if op.name == "memref.extract_aligned_pointer_as_index":
            return f"{operands[0]}.allocation.address"
        if op.name == "memref.extract_strided_metadata":
            return f"({operands[0]}, {operands[0]}.offset, *{operands[0]}.shape, *{operands[0]}.strides)"
        if not op.result_types or not op.result_types[0].startswith("memref") or op.name == "arith.select":
            return f"{operands[0]}.shape[{operands[1]}]" if op.name == "memref.dim" else None
        kind = memref_type(op.result_types[0])
        groups = [list(map(_variable, group)) for group in op.groups()]

        def mixed(static: Sequence[int | None], dynamic: Sequence[str]) -> list[Any]:
            remaining = iter(dynamic)
            return [next(remaining) if item in (DYNAMIC, None) else item for item in static]

        match op.name:
            case "memref.cast" | "memref.memory_space_cast":
                return operands[0]
            case "hivm.hir.bitcast":
                return f"{operands[0]}.retype({kind.element!r})"
            case "memref.reinterpret_cast" | "memref.subview":
                keys = ("static_offsets", "static_sizes", "static_strides")
                offsets, sizes, strides = (
                    mixed(op.integers(key), group) for key, group in zip(keys, groups[1:], strict=True)
                )
                if op.name == "memref.reinterpret_cast":
                    return f"{operands[0]}.reinterpret({offsets[0]}, {_tuple(sizes)}, {_tuple(strides)})"
                kept = _kept_axes(op)
                return f"{operands[0]}.subview({_tuple(offsets)}, {_tuple(sizes)}, {_tuple(strides)}, {_tuple(kept)})"
            case "memref.collapse_shape" | "memref.expand_shape":
                axes = self.keep(json.loads(re.findall(r"reassociation = (\[[][\d, ]*\])", op.attributes)[0]))
                if op.name == "memref.collapse_shape":
                    return f"{operands[0]}.collapse({axes})"
                return f"{operands[0]}.expand({axes}, {_tuple(mixed(kind.shape, operands[1:]))})"
            case "memref.view":
                shape = _tuple(mixed(kind.shape, operands[2:]))
                if op.operands[0] == self.locks:  # a lock is known by its offset
                    return operands[1]
                if op.operands[0] == self.workspace:
                    return f"core.workspace({operands[1]}, {kind.element!r}, {shape})"
                return f"{operands[0]}.shifted({operands[1]}, {kind.element!r}, {shape})"
            case "memref_ext.alloc_workspace":
                shape = _tuple(mixed(kind.shape, groups[1]))
                return f"core.workspace({self.rotate(groups[2])}, {kind.element!r}, {shape})"
            case "hivm.hir.pointer_cast":
                shape = _tuple(mixed(kind.shape, groups[1]))
                if kind.space == "gm":
                    return f"core.tensor_at({groups[0][0]}, {kind.element!r}, {shape})"
                return f"core.buffer({kind.space!r}, {self.rotate(groups[0])}, {kind.element!r}, {shape}, {site})"
        return None

    def rotate(self, addresses: list[str]) -> str:
        """A multibuffer takes its addresses in turn, counting iterations over all enclosing loops."""
        if len(addresses) == 1:
            return addresses[0]
        iteration = "0"
        for number, trips in self.loops:
            iteration = f"({iteration}) * {trips} + {number}"
        return f"{_tuple(addresses)}[({iteration}) % {len(addresses)}]"

    def instruction(self, op: Op, operands: list[str], site: str) -> str:
        match op.name.removeprefix("hivm.hir."):
            case "get_block_idx":
                return "core.program.index"
            case "get_block_num":
                return "core.program.count"
            case "get_sys_cnt":
                return "round(meter.cycles)"
            case "get_sub_block_idx":
                return "core.sub_block"
            case "get_sub_block_num":
                return "2"
            case "sync_block_lock":
                return f"core.lock({operands[0]}, {site})"
            case "sync_block_unlock":
                return f"core.unlock({operands[0]})"
            case "pipe_barrier":
                return f"core.barrier({_pipe(op, 'pipe')})"
            case "set_flag" | "wait_flag" as name:
                event = operands[0] if operands else op.enum("static_event_id").removeprefix("EVENT_ID")
                method = name.replace("flag", "event")
                return f"core.{method}({_pipe(op, 'set_pipe')}, {_pipe(op, 'wait_pipe')}, {event}, {site})"
            case "sync_block_set" | "sync_block_wait" as name:
                static, mode = op.integer("static_flag_id"), op.enum("tsync_instr_mode").partition("_SYNC")[0]
                flag = operands[0] if static is None else static
                if mode == "INTER_SUBBLOCK":
                    raise KeyError("a barrier between the two vector cores")
                follows_arrival, self.arrived = self.arrived, mode == "INTER_BLOCK"
                if self.arrived:
                    return f"core.arrive({_pipe(op, 'tpipe')}, {flag})"
                if follows_arrival and name == "sync_block_wait":
                    return f"yield from core.pass_barrier({flag}, {site})"
                if name == "sync_block_set":
                    return f"core.set_flag({_pipe(op, 'tpipe')}, {flag}, {site})"
                return f"yield from core.wait_flag({_pipe(op, 'pipe')}, {flag}, {site})"
        return f"{self.keep(_BUILDERS[op.name](op, self.compiled.site(op)))}(core, {', '.join(operands)})"


def _kept_axes(op: Op) -> list[int]:
    """A subview may drop axes of size 1. The others are matched to its result type's from the left."""
    sizes, result = op.integers("static_sizes"), memref_type(op.result_types[0])
    kept: list[int] = []
    for axis, size in enumerate(sizes):
        wanted = result.shape[len(kept) :]
        if wanted and (size != 1 or wanted[0] == 1):
            kept.append(axis)
    return kept
