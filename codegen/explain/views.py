"""An explanation as text, as one page, and as a trace in the format that Perfetto reads."""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from ...simulator.clock.timeline import Span
from .. import tables
from ..emit.render import render
from ..errors import Location
from ..parse.syntax import Syntax
from .facts import PIPES, Explanation, KernelFacts

COLUMNS = 4000  # of a timeline. Spans that are closer than one of these are drawn as one.


def as_text(explanation: Explanation) -> str:
    return "\n\n".join([f"{explanation.operator}: {explanation.heading}", *_paragraphs(explanation)])


def _paragraphs(explanation: Explanation) -> Iterator[str]:
    for kernel in explanation.kernels:
        launch = kernel.launch
        busy = (f"{name} {share:.0%}" for name, share in kernel.busy.items() if share >= 0.05)
        memories = (f"{name} {used:,} of {room:,}" for name, (used, room) in kernel.memories.items())
        yield "\n".join(
            [
                f"== {launch.kernel}: {launch.cycles:,} cycles, a grid of {launch.grid[0]}. {kernel.verdict}",
                "Busy: " + (", ".join(busy) or "no pipe reaches 5%"),
                "Bytes on chip: " + ", ".join(memories),
                "Sizes: " + (" ".join(f"{name}={size}" for name, size in kernel.sizes.items()) or "none to choose"),
            ]
        )
        yield from map(tables.table, filter(None, (kernel.stages, kernel.rings, kernel.flags)))


def as_trace(explanation: Explanation) -> str:
    """Each launch is a process, and each pipe of its first program a thread."""
    events: list[dict[str, Any]] = []
    for number, kernel in enumerate(explanation.kernels, 1):
        title = f"{number}. {kernel.launch.kernel} (modelled)"
        events.append({"ph": "M", "name": "process_name", "pid": number, "args": {"name": title}})
        for lane, (name, spans) in enumerate(_lanes(kernel).items(), 1000 * number):
            place = {"pid": number, "tid": lane}
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": name}})
            for span in spans:
                start, end = (round(1000 * cycles / explanation.chip.mhz) for cycles in (span.start, span.end))
                times = {"ts": start / 1000, "dur": (end - start) / 1000}
                events.append({"ph": "X", "name": "wait" if span.waiting else PIPES[span.pipe], **place, **times})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}) + "\n"


def _lanes(kernel: KernelFacts) -> dict[str, list[Span]]:
    grouped = groupby(sorted(kernel.spans), lambda span: f"{span.core}: {PIPES[span.pipe]}")
    return {name: list(spans) for name, spans in grouped}


def _merged(spans: list[Span], resolution: float) -> list[Span]:
    merged = spans[:1]
    for span in spans[1:]:
        if span.waiting == merged[-1].waiting and span.start - merged[-1].end < resolution:
            merged[-1] = merged[-1]._replace(end=span.end)
        else:
            merged.append(span)
    return merged


def _function_at(where: Location) -> tuple[int, str]:
    """The first line and the text of the spec's function that holds a place."""
    syntax = Syntax(Path(where.file))
    for node in syntax.tree.body:
        first = min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))])
        if first <= where.line <= (node.end_lineno or first):
            return first, "\n".join(syntax.lines[first - 1 : node.end_lineno])
    return where.line, where.text


def _spec(kernel: KernelFacts) -> str:
    """The kernel, the fragments that hold its stages, and its schedule."""
    plan = kernel.plan
    places = [plan.kernel.where, *(stage.where for stage in plan.kernel.stages), plan.schedule.where]
    found = dict.fromkeys((Path(where.file).name, *_function_at(where)) for where in places)
    return "\n\n".join(f"# {file}:{line}\n{text}" for file, line, text in found)


def as_html(explanation: Explanation) -> str:
    sections = []
    for kernel in explanation.kernels:
        end = max((span.end for span in kernel.spans), default=1.0)
        lanes = {name: _merged(spans, end / COLUMNS) for name, spans in _lanes(kernel).items()}
        stacks: dict[str, list[list[Any]]] = {}  # tiles that share bytes, at different times, go on separate rows
        for buffer in {each[:3]: each for each in kernel.launch.buffers}.values():
            rows = stacks.setdefault(buffer.memory, [])
            if not (row := next((row for row in rows if row[-1].end <= buffer.start), [])):
                rows.append(row)
            row.append(buffer)
        sections.append({"kernel": kernel, "end": end, "lanes": lanes, "stacks": stacks, "spec": _spec(kernel)})
    return render("explain.html", explanation=explanation, sections=sections)
