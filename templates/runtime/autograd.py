"""Joins a generated forward and backward to autograd and to `torch.library`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .arguments import PLAIN_TENSORS, Declaration, Extent, bind
from .device import Device
from .recordings import replayed
from .sharding import Sharding, is_distributed, on_shards
from .updates import check_apart, check_untracked

# Of the operators in `torch.ops`. Each copy of this package has its own, so that copies can be loaded together.
NAMESPACE = "cubeloom" if __package__ == "cubeloom.generated" else "cubeloom_" + __package__.replace(".", "_")


class Operator:
    """A call goes through `torch.ops` when something traces or intercepts it. Otherwise it saves that host time.

    `inputs` has the type of each argument in a schema, and `sizes` the family's extents and its `Problem`.
    The first `results` of the outputs reach the caller. `layouts` gives the shape and dtype of each output, or None for
    one that a call does not make. `backward` takes the `device` of the inputs, the problem, the inputs, the `saved`
    outputs, the gradients of those in `cotangents` and whether each input in `skippable` needs its own. It returns
    those of `gradients`.
    `omitted` has the inputs that the spec's backward says nothing of, each with the place where it should.
    The inputs in `updated` are written in place.
    """

    sharding = Sharding({}, {})

    def __init__(
        self,
        *,
        name: str,
        inputs: dict[str, str],
        outputs: tuple[str, ...],
        results: int,
        arguments: Sequence[Declaration],
        sizes: tuple[dict[str, Extent], Callable[..., Any]],
        device: Callable[..., Device],
        layouts: Callable[..., Any],
        forward: Callable[..., Any],
        updated: tuple[str, ...] = (),
        differentiable: bool = True,
        backward: Callable[..., Any] | None = None,
        saved: tuple[str, ...] = (),
        cotangents: tuple[str, ...] = (),
        gradients: tuple[str, ...] = (),
        skippable: tuple[str, ...] = (),
        omitted: dict[str, str] | None = None,
    ) -> None:
        self.kinds, self.results, self.differentiable = list(inputs.values()), results, differentiable
        self.names, self.result_names = list(inputs), outputs[:results]
        self.arguments, (self.extents, self.problem) = arguments, sizes
        self.shaping = [list(inputs).index(declared.name) for declared in arguments]
        self.device, self.layouts, self.forward, self.backward = device, layouts, forward, backward
        self.saved, self.cotangents = ([outputs.index(each) for each in names] for names in (saved, cotangents))
        self.gradients = [list(inputs).index(each) for each in gradients]
        self.skippable = [list(inputs).index(each) for each in skippable]
        self.omitted = {
            list(inputs).index(each): f"{each}: requires a gradient, but the backward of {name} returns none for it. "
            f"Add one at {place}, or write `{each}: None` there if it has none"
            for each, place in (omitted or {}).items()
        }
        self.tensors = [position for position, kind in enumerate(self.kinds) if kind.startswith("Tensor")]
        self.updated = {each: self.names.index(each) for each in updated}

        kinds = {
            each: f"Tensor({each}!)" if each in updated else kind.replace("int", "SymInt")
            for each, kind in inputs.items()
        }
        declared = [f"{kind} {each}" for each, kind in kinds.items()]
        self.op = _register(name, declared, self._op, self._fake, updated, len(outputs))
        if backward:
            declared += [f"Tensor {each}" for each in (*saved, *(f"{each}_grad" for each in cotangents))]
            declared += [f"bool needs_{each}" for each in skippable]
            self.backward_op = _register(f"{name}_backward", declared, self._backward_op, self._backward_fake)
            self.op.register_autograd(self._op_gradients, setup_context=self._op_save)
            methods = {"forward": staticmethod(self._eager), "backward": staticmethod(self._eager_gradients)}
            self.function: Any = type(name, (torch.autograd.Function,), methods)

    def bind(self, *shaping: Any) -> Any:
        """Check those arguments, and return the sizes and types of the call."""
        return bind(self.extents, self.arguments, self.problem, shaping)

    def __call__(self, problem: Any, *inputs: Any) -> Sequence[Any]:
        """Its first outputs are the operator's results."""
        for name, position in self.updated.items():
            check_untracked(name, inputs[position])
            if is_distributed(inputs[position]):
                raise TypeError(f"{name}: is updated in place, so pass the local shard and not a DTensor")
        if not self.differentiable and torch.is_grad_enabled():
            with torch.no_grad():
                return self(problem, *inputs)
        if torch.compiler.is_compiling() or self._intercepted(inputs):
            if any(is_distributed(each) for each in self._flatten(inputs)):
                arguments = dict(_pairs(self.names, inputs))
                return on_shards(self._on_shard, self.sharding, self.extents, problem, arguments, self.result_names)
            return _several(self.op(*inputs))
        if not (torch.is_grad_enabled() and (self.backward or any(map(_requires_grad, self._flatten(inputs))))):
            self._before_update(inputs)
            return replayed(self._results, self.device(*inputs), problem, inputs)
        if not self.backward:
            return _several(self.op(*inputs))  # so that a backward raises
        return self.function.apply((problem, inputs), *self._flatten(inputs))

    def _before_update(self, inputs: Sequence[Any]) -> None:
        """Autograd must learn that what it may have saved is no longer there."""
        for name, position in self.updated.items():
            tensors = [(self.names[each], inputs[each]) for each in self.tensors if torch.is_tensor(inputs[each])]
            check_apart(name, inputs[position], tensors)
            torch.autograd.graph.increment_version(inputs[position])

    def _on_shard(self, inputs: list) -> Sequence[Any]:
        return self(self._bind(inputs), *inputs)

    def _intercepted(self, inputs: Sequence[Any]) -> bool:
        for tensor in self._flatten(inputs):
            if tensor is not None and (type(tensor) not in PLAIN_TENSORS or tensor.is_meta):
                return True
        return torch._C._len_torch_dispatch_stack() > 0 or torch._C._are_functorch_transforms_active()

    def _flatten(self, values: Sequence[Any]) -> list:
        """Of one value for each input, those of the tensors, with lists spliced in."""
        flat: list[Any] = []
        for position in self.tensors:
            flat += values[position] if self.kinds[position] == "Tensor[]" else (values[position],)
        return flat

    def _bind(self, inputs: Sequence[Any]) -> Any:
        return self.bind(*(inputs[position] for position in self.shaping))

    def _run(self, problem: Any, inputs: Sequence[Any]) -> tuple:
        return tuple(replayed(self._outputs, self.device(*inputs), problem, inputs))

    def _outputs(self, device: Device, problem: Any, inputs: Sequence[Any]) -> list:
        outputs = _pairs(_distinct(self.forward(device, problem, *inputs)), self.layouts(problem, *inputs))
        return [_reshape(output, layout[0], inputs) if layout else output for output, layout in outputs]

    def _results(self, device: Device, problem: Any, inputs: Sequence[Any]) -> list:
        return self._outputs(device, problem, inputs)[: self.results]

    def _run_backward(self, problem: Any, inputs: Sequence[Any], rest: Sequence[Any]) -> Sequence[Any]:
        return replayed(self._gradients, self.device(*inputs), problem, (*inputs, *rest))

    def _gradients(self, device: Device, problem: Any, given: Sequence[Any]) -> list:
        assert self.backward
        gradients = _pairs(_distinct(self.backward(device, problem, *given)), self._graded(given))
        return [None if like is None else _reshape(each, _gradient_shape(like), given) for each, like in gradients]

    def _graded(self, given: Sequence[Any]) -> list:
        """Of the arguments of a backward, the inputs in `gradients`. One that needs none counts as absent."""
        needs = _pairs(self.skippable, given[len(given) - len(self.skippable) :])
        skipped = [position for position, needed in needs if not needed]
        return [None if position in skipped else given[position] for position in self.gradients]

    def _save(self, ctx: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        ctx.save_for_backward(*self._flatten(inputs), *[outputs[position] for position in self.saved])
        ctx.outline = [
            len(each) if isinstance(each, list) else None if torch.is_tensor(each) else each for each in inputs
        ]
        plain = (each for position, each in enumerate(outputs) if position not in self.cotangents and each is not None)
        ctx.mark_non_differentiable(*plain)
        ctx.needs = [_requires_grad(inputs[position]) for position in self.skippable]
        ctx.refusals = [message for position, message in self.omitted.items() if _requires_grad(inputs[position])]

    def _restore(self, ctx: Any) -> tuple[list, list]:
        """The inputs, and the saved outputs."""
        if ctx.refusals:
            raise RuntimeError(ctx.refusals[0])
        inputs, tensors = list(ctx.outline), iter(ctx.saved_tensors)
        for position in self.tensors:
            count = inputs[position]
            inputs[position] = next(tensors) if count is None else [next(tensors) for _ in range(count)]
        return inputs, list(tensors)

    def _by_input(self, ctx: Any, inputs: Sequence[Any], gradients: Sequence[Any]) -> list:
        """The gradients of a list's tensors are the slices of one."""
        result = [[None] * len(each) if isinstance(each, list) else None for each in inputs]
        for (gradient, like), position in _pairs(
            _pairs(gradients, self._graded([*inputs, *ctx.needs])), self.gradients
        ):
            if like is not None:
                result[position] = list(gradient.unbind()) if isinstance(like, list) else gradient
        return result

    def _eager(self, ctx: Any, call: Any, *_: Any) -> tuple:
        ctx.problem, inputs = call
        outputs = self._run(ctx.problem, inputs)
        self._save(ctx, inputs, outputs)
        ctx.set_materialize_grads(False)
        return outputs

    def _eager_gradients(self, ctx: Any, *given: Any) -> tuple:
        inputs, rest = self._restore(ctx)
        for position in self.cotangents:
            layout = self.layouts(ctx.problem, *inputs)[position] if given[position] is None else None
            rest.append(self._like(inputs).new_zeros(layout[0], dtype=layout[1]) if layout else given[position])
        # The registered backward has no derivative, so under `create_graph` a second one raises.
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0:
            gradients = self.backward_op(*inputs, *self._filled(inputs, rest), *ctx.needs)
        else:
            gradients = self._run_backward(ctx.problem, inputs, rest + ctx.needs)
        return None, *self._flatten(self._by_input(ctx, inputs, gradients))

    def _like(self, inputs: Sequence[Any]) -> torch.Tensor:
        return next(tensor for tensor in self._flatten(inputs) if tensor is not None)

    def _filled(self, inputs: Sequence[Any], tensors: Sequence[Any]) -> list:
        """A registered operator cannot return None."""
        return [self._like(inputs).new_empty(0) if each is None else each for each in tensors]

    def _op(self, *inputs: Any) -> list:
        self._before_update(inputs)
        return self._filled(inputs, _unshared(self._run(self._bind(inputs), inputs), self._flatten(inputs)))

    def _fake(self, *inputs: Any) -> list:
        like, layouts = self._like(inputs), self.layouts(self._bind(inputs), *inputs)
        return self._filled(inputs, [layout and like.new_empty(layout[0], dtype=layout[1]) for layout in layouts])

    def _backward_op(self, *arguments: Any) -> list:
        inputs, rest = arguments[: len(self.kinds)], list(arguments[len(self.kinds) :])
        problem = self._bind(inputs)
        layouts = self.layouts(problem, *inputs)
        tensors = [each if layouts[position] else None for each, position in _pairs(rest, self.saved + self.cotangents)]
        gradients = self._run_backward(problem, inputs, tensors + rest[len(tensors) :])
        return self._filled(inputs, _unshared(gradients, tensors))

    def _backward_fake(self, *arguments: Any) -> list:
        graded = self._graded(arguments)
        likes = [each[0] if isinstance(each, list) else each for each in graded]
        fakes = [
            None if like is None else like.new_empty(_gradient_shape(each)) for like, each in _pairs(likes, graded)
        ]
        return self._filled(arguments, fakes)

    def _op_save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        self._save(ctx, inputs, output)

    def _op_gradients(self, ctx: Any, given: Any) -> tuple:
        inputs, saved = self._restore(ctx)
        gradients = self.backward_op(*inputs, *saved, *[given[position] for position in self.cotangents], *ctx.needs)
        return tuple(self._by_input(ctx, inputs, gradients))


def _register(
    name: str,
    declared: list[str],
    function: Callable[..., list],
    fake: Callable[..., list],
    updated: Sequence[str] = (),
    outputs: int = 0,
) -> Any:
    """`torch.compile` takes an operator that updates an input only if it returns no list."""

    def unlisted(listing: Callable[..., list]) -> Callable[..., Any]:
        return lambda *inputs: tuple(found) if len(found := listing(*inputs)) > 1 else next(iter(found), None)

    schema = f"({', '.join(declared)}) -> " + (f"({', '.join(['Tensor'] * outputs)})" if updated else "Tensor[]")
    function, fake = (unlisted(each) if updated else each for each in (function, fake))
    op = torch.library.custom_op(f"{NAMESPACE}::{name}", function, mutates_args=tuple(updated), schema=schema)
    op.register_fake(fake)
    return op


def _several(returned: Any) -> tuple:
    return () if returned is None else (returned,) if isinstance(returned, torch.Tensor) else tuple(returned)


def _pairs(first: Iterable[Any], second: Iterable[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(first, second)  # noqa: B905 (Python 3.9)


def _distinct(results: Sequence[Any]) -> Sequence[Any]:
    """Where two names stand for one tensor, the second gets a copy."""
    ids = list(map(id, results))
    if len(set(ids)) == len(ids):
        return results
    return [each if each is None or ids.index(id(each)) == at else each.clone() for at, each in enumerate(results)]


def _unshared(results: Sequence[Any], given: Sequence[Any]) -> list:
    """A registered operator cannot return one of its inputs."""
    ids = [id(tensor) for tensor in given if tensor is not None]
    return [each.clone(memory_format=torch.contiguous_format) if id(each) in ids else each for each in results]


def _requires_grad(given: Any) -> bool:
    return any(each is not None and each.requires_grad for each in (given if isinstance(given, list) else [given]))


def _gradient_shape(given: Any) -> Sequence[int]:
    return (len(given), *given[0].shape) if isinstance(given, list) else given.shape


def _reshape(result: torch.Tensor, shape: Sequence[int], given: Sequence[Any]) -> torch.Tensor:
    """In place, since autograd would forbid callers to modify a view. So one of the `given` tensors is copied first."""
    if result.shape == shape:
        return result
    if any(result is each for each in given):
        result = result.clone(memory_format=torch.contiguous_format)
    return result.resize_(shape)
