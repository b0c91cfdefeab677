"""The names of the spec language, so that an editor can complete and explain them and a linter knows them.

A spec may import them, as in `from cubeloom.language import axis, dot`. It is parsed and never executed, so the import
changes nothing, and these functions have no bodies.
"""

from typing import Any

Value = Any  # numbers along named axes
Axis = Any
Type = Any

# Types: `f32[row, dim]` is a tensor, and `f32` a number.
bf16: Type = ...
f16: Type = ...
f32: Type = ...
i8: Type = ...
i32: Type = ...
i64: Type = ...
Optional: Type = ...
Out: Type = ...
InOut: Type = ...
Sum: Type = ...
List: Type = ...
Flat: Type = ...
Grad: Type = ...
Starts: Type = ...
Ends: Type = ...
Pages: Type = ...
size: Type = ...

inf: Value = ...
empty: Value = ...
ascend: Any = ...
cuda: Any = ...
hopper: Any = ...
auto: Any = ...
each: Any = ...


def version(number: int) -> None:
    """The version of the language that the spec is written in."""


def axis(
    extent: str,
    *,
    at_most: int = ...,
    at_least: int = ...,
    typical: int = ...,
    dynamic: bool = False,
    one_of: int | tuple[int, ...] = ...,
    rank: tuple[int, int] = ...,
    ragged: Axis = ...,
    paged: Axis = ...,
    per_launch: int = ...,
    spare: Axis = ...,
) -> Axis:
    """An axis, whose size has the name `extent`. Kernels are compiled for each size, unless it is `dynamic`."""


def twin(axis: Axis) -> Axis:
    """A second axis of the same size, as for a square matrix."""


def parts(**axes: Axis) -> Axis:
    """Static axes end to end. `x.name` is one of them."""


def chain(*links: Axis) -> Axis:
    """Axes that one loop runs through, one after another."""


def cut(axis: Axis, rows: Axis) -> Axis:
    """The pieces of a ragged axis, of so many rows each."""


def dtype(*choices: Type) -> Type:
    """A type that each call binds to one of these."""


def choice(*numbers: int) -> Type:
    """The type of an integer that is one of these."""


def integer(at_least: int = ..., at_most: int = ...) -> Type:
    """The type of an integer within bounds."""


def layouts(padded: str, packed: str) -> Type:
    """The type of an argument that chooses padded or packed sequences."""


def variant(**sizes: int) -> None:
    """A shape to tune and check."""


def operator(
    function: Any = ..., /, *, also: str = ..., as_class: str = ..., differentiable: bool = True, internal: bool = False
) -> Any:
    """What users call. With a result type its body is plain maths, and otherwise it launches kernels."""


def backward(operator: Any) -> Any:
    """The gradients of an operator, in place of derived ones."""


def kernel(tasks: Any) -> Any:
    """One launch, whose independent tasks share these axes."""


def fragment(function: Any) -> Any:
    """A function that is expanded wherever it is called."""


def retype(kernel: Any, /, **types: Type) -> Any:
    """The same kernel with other types."""


def schedule(kernel: Any, target: Any, **options: Any) -> None:
    """How a kernel runs on one target: blocks, tiles, rings, leads and warps."""


def padded(at_most: int) -> Any:
    """A block that is `auto(at_most)` even on a shorter axis."""


def per_thread(elements: int) -> Any:
    """As many warps as give each thread so many elements of the largest tile."""


def ring(depth: Any, dtype: Type = ..., *, layout: tuple[Axis, ...] = ...) -> Any:
    """The slots through which a value passes between stages."""


def signal(stage: str, to: str, *, ahead: int = 0) -> Any:
    """Once `stage` has finished step i, `to` may begin step i + `ahead`."""


def cube(name: str) -> Any:
    """A stage that forms products."""


def vector(name: str, *, split: Axis = ...) -> Any:
    """A stage on the vector cores, each of which takes half of `split`."""


def blocks(axis: Axis) -> Any:
    """Walk an axis many elements at a time."""


def chunks(axis: Axis) -> Any:
    """Launch kernels on a chunk of a ragged axis at a time."""


def carry(initial: Value, *axes: Axis) -> Value:
    """An f32 value that each step of the loop updates."""


def window(axis: Axis, first: Value, end: Value, *, picks: Value = ...) -> None:
    """Only these positions of an axis count."""


def limit(axis: Axis, at_most: int) -> None:
    """A task holds a dynamic axis whole, up to so many positions."""


def divide(axis: Axis, among: Axis) -> None:
    """The tasks along `among` get an equal window each."""


def slide(axis: Axis, taps: Axis, *, step: Axis = ...) -> None:
    """Each position has the last few rows at hand, for `unfold` and `fold`."""


def unfold(x: Value, *, before: Value = ...) -> Value:
    """The rows that end at each position."""


def fold(x: Value) -> Value:
    """The transpose of `unfold`."""


def top(x: Value, into: Axis, among: Value = ..., *, over: Axis = ...) -> Any:
    """The positions and values of the greatest entries: `over` an axis of a value, or `among` a tensor's first."""


def argmax(x: Value, over: Axis) -> Value:
    """The position of the first greatest entry."""


def fits(kernel: Any) -> Any:
    """Whether a kernel would run as warp groups."""


def needs(tensor: Value) -> Any:
    """In a backward: whether an input requires its gradient."""


def dot(a: Value, b: Value, over: Axis, *, dtype: Type = ...) -> Value:
    """A product of matrices. Its operands are rounded to their tensors' type."""


def sum(x: Value, over: Axis) -> Value:
    """The sum along an axis."""


def mean(x: Value, over: Axis) -> Value:
    """The mean along an axis."""


def max(x: Value, over: Axis) -> Value:
    """The greatest along an axis."""


def min(x: Value, over: Axis) -> Value:
    """The least along an axis."""


def softmax(x: Value, over: Axis) -> Value:
    """Weights that add up to 1. Where every logit is -inf, they are zeros."""


def logsumexp(x: Value, over: Axis) -> Value:
    """log(sum(exp(x))), without overflow."""


def cumsum(x: Value, over: Axis, *, reverse: bool = False, exclusive: bool = False, dtype: Type = ...) -> Value:
    """The running sum along a static axis."""


def position(axis: Axis) -> Value:
    """0, 1, 2 and so on along an axis."""


def within(index: Any, axis: Axis = ...) -> Value:
    """Whether an index is in an axis's range. With an axis alone, whether a position is in its window."""


def gather(*tensors: Value, **axis_and_index: Value) -> Value:
    """`gather(x, key=idx)` takes x at the positions `idx`. One that is out of range gives zeros."""


def slice(x: Value, *, start: Value = 0, step: int = 1, **axis_and_shorter: Axis) -> Value:
    """`slice(x, dim=half, start=4)` takes as many elements along `dim` as `half` has."""


def concat(axis: Axis, /, **parts: Value) -> Value:
    """Values end to end, one for each of an axis's `parts`."""


def scatter(tensor: Value, value: Value, /, **axis_and_index: Value) -> None:
    """`scatter(pool, rows, slot=idx)` writes to an `InOut` or an `Out`. An index that is out of range is skipped."""


def scatter_add(*sums_and_rows: Value, **axis_and_index: Value) -> None:
    """`scatter_add(total, rows, key=idx)` adds rows to a `Sum`."""


def rename(x: Value, **twins: Axis) -> Value:
    """The same values along twins of their axes."""


def rounded(x: Value, dtype: Type) -> Value:
    """The nearest value of a narrower type."""


def detach(x: Value) -> Value:
    """The same value, through which no gradient flows."""


def where(condition: Value, x: Value, y: Value) -> Value:
    """x where the condition holds, and y elsewhere."""


def clamp(x: Value, low: Value, high: Value) -> Value:
    """x, brought within bounds."""


def maximum(x: Value, y: Value) -> Value:
    """The greater, elementwise. NaN propagates."""


def minimum(x: Value, y: Value) -> Value:
    """The lesser, elementwise. NaN propagates."""


def _elementwise(x: Value) -> Value:
    """Elementwise, in f32."""


exp = exp2 = log = sqrt = rsqrt = sigmoid = tanh = softplus = erf = sin = cos = abs = floor = _elementwise
