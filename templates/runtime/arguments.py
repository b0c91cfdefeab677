"""Checks and views of an operator's arguments."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Union

import torch

INDEX_TYPES = (torch.int32, torch.int64)
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
MOST_REMEMBERED = 4096
_BOUND: dict[tuple, Any] = {}  # the checks would otherwise be half of a call's time on the host


class MixedTypes(TypeError, ValueError):
    """Each tensor has a dtype that would do, but they must have the same."""


class Packing(NamedTuple):
    """How the tensors of one call hold a ragged axis."""

    rows: int = 0  # of the batch
    packed: bool = False
    ends: torch.Tensor | None = None  # if sequences are packed or in pages
    origin: int = 0  # of a chunk: its first position if sequences are packed, and otherwise its first row
    table: torch.Tensor | None = None  # each sequence's pages
    pages: int = 0  # how many there are
    full: bool = False  # whether the host knows that the last packed sequence ends where the tensor does

    @property
    def batch(self) -> tuple[int, ...]:
        """The rows as a dimension of the caller's tensors. Packed ones have none."""
        return () if self.packed else (self.rows,)

    @property
    def sequences(self) -> int:
        return self.rows if self.ends is None else len(self.ends)

    @property
    def has_tail(self) -> bool:
        """Whether there may be rows after the last sequence. They belong to none, and no task takes them up."""
        return self.packed and not self.full

    def blocks(self, extent: int, block: int) -> int:
        """Enough blocks to cover each sequence. See `find_sequence`."""
        if self.packed and extent:
            return extent // block + self.sequences * (block > 1)
        return self.rows * -(-extent // block)


class Extent(NamedTuple):
    least: int = 0
    most: int = 0
    rank: tuple[int, int] | None = None  # the least and most dimensions that it stands for
    terms: tuple | None = None  # if it follows from other sizes: a sum of products of them
    ragged: str = ""  # the number of sequences, if each has a length of its own
    page: str = ""  # the rows of a page, if it may be given in pages
    cut: tuple[str, str] | None = None  # if it counts pieces: the size that they are cut from, and their rows
    choices: tuple[int, ...] = ()


class Tensor(NamedTuple):
    name: str
    shapes: tuple[tuple[str, ...], ...]  # the names of its sizes, in each form that it may have
    dtypes: tuple[torch.dtype, ...]
    variable: str | None = None  # that its dtype binds
    length: str = ""  # if it is a list of tensors, the name of their number
    optional: bool = False
    flat: bool = False


class Size(NamedTuple):
    name: str
    extent: str


class Layout(NamedTuple):
    """An argument that is true if sequences are packed."""

    name: str


class Pages(NamedTuple):
    """An optional table of pages for each sequence."""

    name: str
    extent: str


class Bounds(NamedTuple):
    """A running total of the sequences' lengths."""

    name: str
    extent: str
    leading_zero: bool
    packs: bool = False  # giving it is what makes tensors packed, and they keep a batch of one
    read: bool = False  # the host must read it, since a tensor's shape depends on it
    cover: bool = False  # the last sequence must end where the tensor does


Declaration = Union[Tensor, Size, Layout, Pages, Bounds]  # noqa: UP007 (Python 3.9)


def bind(
    extents: dict[str, Extent],
    declarations: Sequence[Declaration],
    problem: Callable[..., Any],
    arguments: Sequence[Any],
) -> Any:
    """Check arguments against their declarations and each other. `problem` takes each size and dtype variable."""
    key = None if torch.compiler.is_compiling() else _outline(declarations, arguments)
    if key is None:
        return problem(**_bind(extents, declarations, arguments))
    if (bound := _BOUND.get(key)) is None:
        if len(_BOUND) >= MOST_REMEMBERED:
            _BOUND.clear()
        bound = _BOUND[key] = problem(**_bind(extents, declarations, arguments))
    return bound


def _outline(declarations: Sequence[Declaration], arguments: Sequence[Any]) -> tuple | None:
    """All that the checks look at. None if that includes a tensor's contents, or an argument is unusual."""
    key: list[Any] = [id(declarations)]
    for position, value in enumerate(arguments):
        kind = type(value)
        if value is None or kind is int or kind is bool:
            key.append((kind, value))
            continue
        if listed := kind is list or kind is tuple:
            key.append(len(value))
        for each in value if listed else (value,):
            if type(each) not in PLAIN_TENSORS or type(declarations[position]) is not Tensor or each.is_nested:
                return None
            key.append((each.shape, each.dtype, each.device, each.layout))
    return tuple(key)


def _bind(extents: dict[str, Extent], declarations: Sequence[Declaration], arguments: Sequence[Any]) -> dict:
    binding = _Binding(extents)
    for position, declared in enumerate(declarations):
        value = arguments[position]
        if isinstance(declared, Size):
            if isinstance(value, bool) or not isinstance(value, (numbers.Integral, torch.SymInt)):
                raise TypeError(f"{declared.name}: expected a whole number, got {type(value).__name__}")
            binding.size(declared.name, declared.extent, _integer(value))
        elif isinstance(declared, Layout):
            binding.packed = value
        elif isinstance(declared, Pages):
            binding.pages(declared, value)
        elif isinstance(declared, Bounds):
            binding.packs(declared, value) if declared.packs else binding.bounds(declared, value)
        elif declared.length:
            binding.sequence(declared, value)
        elif value is not None or not declared.optional:
            binding.tensor(declared, declared.name, value)
    binding.finish()
    return binding.bound


class _Binding:
    def __init__(self, extents: dict[str, Extent]) -> None:
        self.extents = extents
        self.bound: dict[str, Any] = {}
        self.origin: dict[str, str] = {}  # the argument that has bound each
        self.derived: list[tuple] = []  # checked last, when the sizes that they follow from are known
        self.first: tuple[str, torch.device] | None = None
        self.packed = False
        self.tables: dict[str, torch.Tensor] = {}
        self.packer: tuple[Bounds, torch.Tensor] | None = None  # the bounds that have made tensors packed
        self.totals: dict[str, tuple[Bounds, torch.Tensor]] = {}  # the bounds that count

    def finish(self) -> None:
        for extent, declared in self.extents.items():
            if declared.least == declared.most > 0:  # no argument needs to give it
                self.bound.setdefault(extent, declared.least)
        if self.packer:
            self.bounds(*self.packer)
        for extent, declared in self.extents.items():
            if declared.cut and declared.cut[0] in self.bound and declared.cut[1] in self.bound:
                self._cut(extent, *declared.cut)
        for _ in self.derived:  # one may give what another needs
            for name, extent, size, axis in self.derived:
                self._solve_one(name, extent, size, axis)
        for name, extent, size, axis in self.derived:
            terms = self.extents[extent].terms or ((extent,),)
            found = "its number of elements" if axis is None else f"axis {axis}"
            if len(terms) == 1:
                self._solve(name, found, terms[0], size)
            expected = sum([math.prod([self.bound[factor] for factor in term]) for term in terms])
            if size != expected:
                wanted = extent if extent.isdigit() else f"{extent} = {expected}"
                raise ValueError(f"{name}: {found} is {size}, and must be {wanted}")

    def _solve_one(self, name: str, extent: str, size: int, axis: int | None) -> None:
        """Where parts lie end to end, and all that is not known of them is one size."""
        terms = self.extents[extent].terms or ()
        unknown = [[factor for factor in term if factor not in self.bound] for term in terms]
        names = {factor for factors in unknown for factor in factors}
        if len(names) != 1 or max([len(factors) for factors in unknown]) > 1:
            return
        sizes = [math.prod([self.bound.get(factor, 1) for factor in term]) for term in terms]
        times = sum([each for position, each in enumerate(sizes) if unknown[position]])
        rest, factor = sum(sizes) - times, names.pop()
        if len(terms) == 1:
            self._solve(name, "its number of elements" if axis is None else f"axis {axis}", terms[0], size)
        elif times == 0 or (size - rest) % times:
            raise ValueError(f"{name}: has {size} elements where it must have {extent}, for a whole number {factor}")
        else:
            self.size(name, factor, (size - rest) // times)

    def _solve(self, name: str, found: str, factors: tuple[str, ...], size: int) -> None:
        """Of the factors that nothing else fixes, the first takes what is left of their product, and the rest are 1."""
        fixed = [factor for factor in factors if factor in self.bound]
        if len(fixed) == len(factors):
            return
        known = math.prod([self.bound[factor] for factor in fixed])
        if known == 0 or size % known:
            raise ValueError(f"{name}: {found} is {size}, and must be a multiple of {' * '.join(fixed)} = {known}")
        for position, factor in enumerate([factor for factor in factors if factor not in fixed]):
            self.size(name, factor, 1 if position else size // known)

    def _cut(self, extent: str, whole: str, rows: str) -> None:
        """Unless the bounds are read, packed sequences get room for as many pieces as they could have."""
        packing, total, step = self.bound[f"{whole}_packing"], self.bound[whole], self.bound[rows]
        count, ends = packing.blocks(total, step) if packing.packed else -(-total // step), None
        if packing.packed:
            declared, totals = self.totals[whole]
            if declared.read:
                lengths = _lengths(declared, _at_hand(totals) or totals.tolist(), total)
                running = list(itertools.accumulate([-(-length // step) for length in lengths]))
                count, ends = running[-1], torch.tensor(running, dtype=torch.int32, device=totals.device)
        self.bound[extent], self.bound[f"{extent}_packing"] = count, Packing(packing.rows, packing.packed, ends)

    def size(self, name: str, extent: str, size: int, axis: int | None = None) -> None:
        declared = self.extents[extent]
        if declared.terms or declared.cut:
            self.derived.append((name, extent, size, axis))
            return
        if extent in self.bound:
            if self.bound[extent] == size:
                return
            problem = f"but {self.origin[extent]} has {self.bound[extent]}"
        elif declared.choices and size not in declared.choices:
            problem = f"and must be {' or '.join([str(each) for each in declared.choices])}"
        elif size < declared.least or size > declared.most:
            problem = f"and must be from {declared.least} to {declared.most}"
        else:
            self.bound[extent], self.origin[extent] = size, name
            return
        what = "" if name == extent else f"{extent} " if axis is None else f"{extent} (axis {axis}) "
        raise ValueError(f"{name}: {what}is {size}, {problem}")

    def sequence(self, declared: Tensor, tensors: Any) -> None:
        name = declared.name
        if not isinstance(tensors, (list, tuple, torch.nn.ParameterList)):
            raise TypeError(f"{name}: expected a list or tuple of tensors, got {type(tensors).__name__}")
        if len(tensors) == 0:
            raise ValueError(f"{name}: expected at least one tensor")
        self.size(name, declared.length, len(tensors))
        self.tensor(declared, f"{name}[0]", tensors[0])
        first = tensors[0].shape, tensors[0].dtype, tensors[0].device, tensors[0].layout
        for index, tensor in enumerate(tensors):
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"{name}[{index}]: expected a tensor, got {type(tensor).__name__}")
            if (tensor.shape, tensor.dtype, tensor.device, tensor.layout) != first:
                raise ValueError(f"{name}[{index}]: is {_describe(tensor)}, but {name}[0] is {_describe(tensors[0])}")

    def pages(self, declared: Pages, table: Any) -> None:
        if table is not None:
            sequences = self.extents[declared.extent].ragged
            self._kind(Tensor(declared.name, (), INDEX_TYPES), declared.name, table)
            if table.dim() != 2:
                raise ValueError(f"{declared.name}: expected shape [{sequences}, pages], got {list(table.shape)}")
            self.size(declared.name, sequences, table.shape[0], 0)
            self.tables[declared.extent] = table.contiguous()

    def packs(self, declared: Bounds, totals: Any) -> None:
        self.packed, self.packer = totals is not None, None if totals is None else (declared, totals)

    def bounds(self, declared: Bounds, totals: Any) -> None:
        """They are needed for packed or paged tensors, and otherwise ignored."""
        name, key = declared.name, f"{declared.extent}_packing"
        if key not in self.bound or not (self.packed or declared.extent in self.tables):
            return
        if totals is None:
            raise ValueError(
                f"{name}: is required, since {self.origin[declared.extent]} is {'packed' if self.packed else 'paged'}"
            )
        self._kind(Tensor(name, (), INDEX_TYPES), name, totals)
        sequences, extra = self.extents[declared.extent].ragged, int(declared.leading_zero)
        if totals.dim() != 1 or totals.shape[0] < extra + (self.packed and self.bound[declared.extent] > 0):
            wanted = f"[{sequences}{' + 1' * extra}], with at least one sequence"
            raise ValueError(f"{name}: expected shape {wanted}, got {list(totals.shape)}")
        if self.packer and self.bound.get(sequences, totals.shape[0] - extra) != totals.shape[0] - extra:
            found = f"has {self.bound[sequences]} sequences, but {name} has {totals.shape[0] - extra}"
            raise ValueError(f"{self.origin[sequences]}: {found}")
        self.size(name, sequences, totals.shape[0] - extra)
        values, total = _at_hand(totals), self.bound[declared.extent] if self.packed else None
        if values and (declared.cover or hasattr(totals, "listed")):
            _lengths(declared, values, None if declared.extent in self.tables else total)
        self.totals[declared.extent] = declared, totals
        ends = (totals[1:] if extra else totals).contiguous()
        self.bound[key] = self.bound[key]._replace(ends=ends, full=values[-1] == total if values else False)

    def tensor(self, declared: Tensor, name: str, tensor: Any) -> None:
        self._kind(declared, name, tensor)
        ragged = [extent for extent in declared.shapes[0] if self.extents[extent].ragged]
        if declared.flat:
            self.size(name, declared.shapes[0][0], tensor.numel())
        elif not ragged:
            self._shape(declared.shapes, name, tuple(tensor.shape))
        elif ragged[0] in self.tables:
            self._paged(declared.shapes[0], name, tuple(tensor.shape), ragged[0])
        else:
            sequences, shapes = self.extents[ragged[0]].ragged, declared.shapes
            shape, batch = tuple(tensor.shape), shapes[0].index(sequences)
            if self.packer and shape[batch : batch + 1] != (1,):
                raise ValueError(f"{self.packer[0].name}: needs a batch of 1, but {name} has shape {list(shape)}")
            if self.packer:
                shapes = tuple([tuple(["1" if each == sequences else each for each in sizes]) for sizes in shapes])
            elif self.packed:
                shapes = tuple([tuple([each for each in sizes if each != sequences]) for sizes in shapes])
            self._shape(shapes, name, shape)
            for extent in [extent for extent in ragged if extent not in self.tables]:
                self.bound[f"{extent}_packing"] = Packing(1 if self.packed else self.bound[sequences], self.packed)

    def _paged(self, sizes: tuple[str, ...], name: str, shape: tuple, extent: str) -> None:
        """Pages take the place of the sequences, and the rows of a page that of their positions."""
        table, page = self.tables[extent], self.extents[extent].page
        sizes = tuple([page if each == extent else each for each in sizes[1:]])
        if len(shape) != len(sizes) + 1 or (table.numel() > 0 and shape[0] == 0):
            raise ValueError(
                f"{name}: expected shape [pages, {', '.join(sizes)}], with at least one page, got {list(shape)}"
            )
        for axis, each in enumerate(sizes):
            self.size(name, each, shape[axis + 1], axis + 1)
        self.size(name, extent, table.shape[1] * self.bound[page])
        self.bound[f"{extent}_packing"] = Packing(table.shape[0], table=table, pages=shape[0])

    def _kind(self, declared: Tensor, name: str, tensor: Any) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name}: expected a tensor, got {type(tensor).__name__}")
        if tensor.layout != torch.strided:
            raise TypeError(f"{name}: expected a dense tensor, got layout {tensor.layout}")
        dtype, variable, bound = tensor.dtype, declared.variable, self.bound
        if dtype not in declared.dtypes:
            raise TypeError(
                f"{name}: expected dtype {' or '.join([str(each) for each in declared.dtypes])}, got {dtype}"
            )
        if variable is not None:
            if variable in bound and bound[variable] != dtype:
                raise MixedTypes(f"{name}: has dtype {dtype}, but {self.origin[variable]} has {bound[variable]}")
            bound[variable], self.origin[variable] = dtype, name
        if self.first is None:
            self.first = name, tensor.device
        elif tensor.device != self.first[1]:
            raise ValueError(f"{name}: is on {tensor.device}, but {self.first[0]} is on {self.first[1]}")

    def _shape(self, shapes: Sequence[tuple[str, ...]], name: str, shape: tuple) -> None:
        if len(shapes) > 1:  # of those with one rank, the first that agrees with the sizes so far
            shapes = [
                *[
                    sizes
                    for sizes in shapes
                    if shape == tuple([1 if each == "1" else self.bound.get(each) for each in sizes])
                ],
                *shapes,
            ]
        forms = [(sizes, self._ranks(sizes)) for sizes in shapes]
        for sizes, (least, most) in forms:
            rank = len(shape) - len(sizes) + 1  # of the size that stands for several dimensions, if one does
            if least <= rank <= most:
                break
        else:
            wanted = " or ".join([f"[{', '.join([self._label(each) for each in sizes])}]" for sizes, _ in forms])
            raise ValueError(f"{name}: expected shape {wanted}, got {list(shape)}")
        axis = 0
        for extent in sizes:
            if not self.extents[extent].rank:
                self.size(name, extent, shape[axis], axis)
                axis += 1
                continue
            span, key = shape[axis : axis + rank], f"{extent}_shape"
            if key in self.bound and self.bound[key] != span:
                raise ValueError(
                    f"{name}: has {extent} {list(span)}, but {self.origin[extent]} has {list(self.bound[key])}"
                )
            self.size(name, extent, math.prod(span))
            self.bound[key] = span
            axis += rank

    def _ranks(self, sizes: tuple[str, ...]) -> tuple[int, int]:
        for extent in sizes:
            if rank := self.extents[extent].rank:
                span = self.bound.get(f"{extent}_shape")
                return rank if span is None else (len(span), len(span))
        return 1, 1

    def _label(self, extent: str) -> str:
        if not self.extents[extent].rank:
            return extent
        least, most = self._ranks((extent,))
        return (
            f"{extent} in {least if least == most else f'{least} to {most}'} dimensions"
            if (least, most) != (1, 1)
            else extent
        )


def _at_hand(totals: torch.Tensor) -> list[int] | None:
    """Their values, if the host has them with no wait."""
    if torch.compiler.is_compiling() or type(totals) is not torch.Tensor:
        return None
    return totals.tolist() if totals.is_cpu else getattr(totals, "listed", None)


def _lengths(declared: Bounds, values: list[int], total: int | None) -> list[int]:
    """Of the sequences, which share `total` rows unless they are in pages."""
    bounds = [0] * (not declared.leading_zero) + values
    lengths = [end - bounds[position] for position, end in enumerate(bounds[1:])]
    fits = total is None or (bounds[-1] == total if declared.cover else bounds[-1] <= total)
    if bounds[0] != 0 or not fits or min(lengths, default=0) < 0:
        shown = values if len(values) <= 10 else f"[{values[0]}, ..., {values[-1]}]"
        limit = "" if total is None else f" to {'' if declared.cover else 'at most '}{declared.extent} = {total}"
        raise ValueError(f"{declared.name}: must rise from 0{limit}, got {shown}")
    return lengths


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}" + f" ({tensor.layout})" * (
        tensor.layout != torch.strided
    )


def _integer(value: Any) -> Any:
    """A traced size stays symbolic."""
    return value if isinstance(value, torch.SymInt) else int(value)


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name}: expected a number, got {type(value).__name__}")
    return float(value)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, numbers.Integral)) or value not in (0, 1):
        raise TypeError(f"{name}: expected True or False, got {value!r}")
    return bool(value)


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name}: expected a whole number, got {type(value).__name__}")
    if not least <= (number := _integer(value)) <= most:
        raise ValueError(f"{name}: is {value}, and must be from {least} to {most}")
    return number


def is_packed(name: str, value: Any, layouts: tuple[str, str]) -> bool:
    if not isinstance(value, str) or value not in layouts:
        raise ValueError(f"{name}: expected {layouts[0]!r} or {layouts[1]!r}, got {value!r}")
    return value == layouts[1]


def choice(name: str, value: Any, choices: tuple[int, ...]) -> int:
    if not isinstance(value, numbers.Integral) or value not in choices:
        raise ValueError(f"{name}: expected {' or '.join([str(each) for each in choices])}, got {value!r}")
    return int(value)
