"""The Tile IR's operations besides arithmetic signs, each with the rule for its type."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, reduce

from ..dtypes import BOOL, F32, I8, I32, I64, DType
from .expressions import ADD, AND, MUL, ONE, TRUE, ZERO, Apply, Expr, Operand, TileOp, Type, lift, promoted


def _like(*operands: Expr, **_: Expr) -> Type:
    return operands[0].type.at_run_time


def _of_all(*operands: Expr, **_: Expr) -> Type:
    return promoted(*operands).at_run_time


def _scalar(dtype: DType) -> Callable[..., Type]:
    return lambda *_, **__: Type(dtype)


def _rank(shape: Expr) -> int:
    return _rank(shape.operands[1]) if is_op(shape, choose) else len(shape.operands)


def _shaped(x: Expr, shape: Expr) -> Type:
    return replace(x.type.at_run_time, rank=_rank(shape))


def _reduced(x: Expr, axis: Expr | None = None, keep_dims: Expr | None = None) -> Type:
    return Type(x.type.dtype, x.type.rank if keep_dims else x.type.rank - 1 if axis else 0)


def _selected(condition: Expr, x: Expr, y: Expr) -> Type:
    return replace(_of_all(x, y), rank=max(condition.type.rank, x.type.rank, y.type.rank))


# At compile time. Only the chosen arm is compiled.
both = TileOp("both", promoted)
unless = TileOp("unless", promoted)
choose = TileOp("choose", lambda _, x, y: replace(promoted(x, y), rank=x.type.rank))
element_type = TileOp("element_type", lambda pointer: Type(pointer.type.dtype, constant=True))
pointer_type = TileOp("pointer_type", lambda pointer: Type(pointer.type.dtype, pointer=True, constant=True))

program_id = TileOp("program_id", _scalar(I32))
num_programs = TileOp("num_programs", _scalar(I32))
arange = TileOp("arange", lambda first, end, **_: Type(I32, 1))
zeros = TileOp("zeros", lambda shape, kind, **_: Type(kind.type.dtype, _rank(shape)))
full = TileOp("full", lambda shape, value, kind, **_: Type(kind.type.dtype, _rank(shape)))
zeros_like = TileOp("zeros_like", _like)

cast = TileOp("cast", lambda x, kind: Type(kind.type.dtype, x.type.rank, kind.type.pointer))
cdiv = TileOp("cdiv", _of_all)
maximum = TileOp("maximum", _of_all)  # with the option `propagate_nan`
minimum = TileOp("minimum", _of_all)
where = TileOp("where", _selected)

expand = TileOp("expand", _shaped)  # the list has True for each dimension of the operand, and False for a new one
broadcast_to = TileOp("broadcast_to", _shaped)
reshape = TileOp("reshape", _shaped)
trans = TileOp("trans", _like)
gather = TileOp("gather", _like)
extract_slice = TileOp("extract_slice", _like)
insert_slice = TileOp("insert_slice", _like)

REDUCTIONS = {name: TileOp(name, _reduced) for name in ("sum", "max", "min")}
cumsum = TileOp("cumsum", _like)
dot = TileOp("dot", lambda x, *_, **__: Type(I32 if x.type.dtype == I8 else F32, 2))
load = TileOp("load", lambda address, **_: Type(address.type.dtype, address.type.rank))


@cache
def function(name: str) -> TileOp:
    """An elementwise function of floats, under Triton's name for it."""
    return TileOp(name, _of_all)


# Helpers. Their docstrings in `templates/runtime/` say what they do.
LOG2E = TileOp("LOG2E", lambda: Type(F32, constant=True), "primitives")
inside = TileOp("inside", lambda index, *_: Type(BOOL, index.type.rank), "primitives")
confine = TileOp("confine", lambda position, *_: Type(I32, position.type.rank), "primitives")
floor_divide = TileOp("floor_divide", _of_all, "primitives")
floor_divide_tiles = TileOp("floor_divide_tiles", _of_all, "primitives")
cumsum_before, cumsum_by_product, shifted, formed_once = (
    TileOp(name, _like, "primitives") for name in ("cumsum_before", "cumsum_by_product", "shifted", "formed_once")
)
dot_in_pieces = TileOp("dot_in_pieces", dot.typing, "primitives")
only_live = TileOp("only_live", _like, "primitives")
vector_core = TileOp("vector_core", _scalar(I32), "primitives")
forbid_halving = TileOp("forbid_halving", _scalar(I32), "primitives")
find_sequence, sequence_row = (TileOp(name, _scalar(I64), "ragged") for name in ("find_sequence", "sequence_row"))
find_block, first_piece, paged_length, sequence_begin, sequence_length = (
    TileOp(name, _scalar(I32), "ragged")
    for name in ("find_block", "first_piece", "paged_length", "sequence_begin", "sequence_length")
)
in_sequence = TileOp("in_sequence", _scalar(BOOL), "ragged")
pick = TileOp("pick", lambda index, first, *_: first.type)  # one of its pointers


# Among warp groups. A ring has the type of its slots, and a layout is a compile-time value.
_LAYOUT = Type(I32, constant=True)
new_ring = TileOp("new_ring", lambda kind, shape: Type(kind.type.dtype, _rank(shape) - 1), "warp_groups")
new_flag, copy, meet, publish, signal, signal_once_copied, wait, wait_for_copies = (
    TileOp(name, _scalar(I32), "warp_groups")
    for name in ("new_flag", "copy", "meet", "publish", "signal", "signal_once_copied", "wait", "wait_for_copies")
)
slot, part, take, permute = (TileOp(name, _like, method=True) for name in ("index", "slice", "load", "permute"))
only_slot = TileOp("only_slot", _scalar(I32), "warp_groups")
put = TileOp("store", _scalar(I32), method=True)
add_product, add_products = (TileOp(name, dot.typing, "warp_groups") for name in ("add_product", "add_products"))
num_warps, slice_layout = (TileOp(name, lambda *_: _LAYOUT) for name in ("num_warps", "SliceLayout"))
plain_layout, product_layout, memory_layout = (
    TileOp(f"{name}_layout", lambda *_: _LAYOUT, "warp_groups") for name in ("plain", "product", "memory")
)
convert_layout = TileOp("convert_layout", _like)
for_memory, sigmoid = (TileOp(name, _like, "warp_groups") for name in ("for_memory", "sigmoid"))
spread_to = TileOp("spread_to", lambda x, shape, _: _shaped(x, shape), "warp_groups")
all_inside = TileOp("all_inside", inside.typing, "warp_groups")


def pick_name(node: Apply) -> str:
    """Each number of pointers has a helper of its own."""
    return f"pick_of_{len(node.args) - 1}"


def total(terms: Iterable[Operand]) -> Expr:
    """Their sum from the left. The terms of a term that is itself a sum join it one by one."""
    flat = [part for term in map(lift, terms) for part in _terms(term)]
    return reduce(ADD, flat) if flat else ZERO


def _terms(term: Expr) -> list[Expr]:
    return [*_terms(term.args[0]), term.args[1]] if isinstance(term, Apply) and term.op is ADD else [term]


def product(factors: Iterable[Operand]) -> Expr:
    kept = [factor for factor in map(lift, factors) if factor != ONE]
    return reduce(MUL, kept) if kept else ONE


def every(tests: Iterable[Expr]) -> Expr:
    """Whether all of some masks or conditions hold."""
    return reduce(AND, listed) if (listed := list(tests)) else TRUE


def every_switch(tests: Iterable[Expr]) -> Expr:
    return reduce(both, listed) if (listed := list(tests)) else TRUE


def i64(x: Operand) -> Expr:
    return cast(x, I64)


def i32(x: Operand) -> Expr:
    return cast(x, I32)


def f32(x: Operand) -> Expr:
    return cast(x, F32)


def is_op(expression: Expr | None, op: TileOp) -> bool:
    return isinstance(expression, Apply) and expression.op is op
