"""NVIDIA's GPUs, through upstream Triton."""

from dataclasses import replace

from ..tile import Apply, Assign, Block, Expr, Function, Loop, Over, Statement, Symbol, ops, updated_in
from .target import Target, Workaround, as_pass

TRITON = "Triton 3.6"


def three_pass_products(function: Function) -> Function:
    """The option is ignored for narrower types."""

    def rule(node: Expr) -> Expr:
        wide = isinstance(node, Apply) and node.op is ops.dot and "f32" in node.args[0].type.dtype.choices
        return node.with_options(input_precision="tf32x3") if wide and isinstance(node, Apply) else node

    return function.with_expressions(rule)


def add_zero_to_prefetch(function: Function) -> Function:
    def rule(each: Statement) -> Block:
        if not (isinstance(each, Loop) and each.over is Over.STEPS):
            return [each]
        carried = updated_in(each.body)

        def changed(inner: Statement) -> Statement:
            match inner:
                case Assign((target,), (Symbol() as value,)) if {target, value} <= carried:
                    return replace(inner, values=(value + 0.0,), note="or Triton would not prefetch in this loop")
            return inner

        return [replace(each, body=list(map(changed, each.body)))]

    return function.with_statements(rule)


CUDA = Target(
    name="cuda",
    title="CUDA",
    dialect="cuda",
    memories={"registers": 192},  # of a thread's 255, for tiles. The device says how much shared memory it has.
    capacity="shared_bytes",
    options=("warps", "stages", "registers", "detach", "two_powers"),
    has_warps=True,
    powers_of_two=True,
    scans_by_product=True,
    scans_any_function=True,
    multiplies_narrow=True,
    constant_strides=True,
    workarounds=(
        as_pass(three_pass_products, TRITON),
        as_pass(add_zero_to_prefetch, TRITON),
        Workaround("exp_by_exp2", TRITON),
        Workaround("add_long_products_outside", "Hopper's tensor cores"),
        Workaround("logits_in_pieces", "Hopper's tensor cores"),
        Workaround("one_rank", TRITON),
        Workaround("fill_scalars", "Triton's interpreter"),
        Workaround("four_warps", TRITON),
        Workaround("split_descriptors", "ptxas 12.8 and later"),
        Workaround("keep_operands", "ptxas before 13.4"),
    ),
)
