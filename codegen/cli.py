"""The `cubeloom` command. Results go to stdout and progress to stderr."""

import argparse
import json
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from .. import __version__
from ..simulator import SimulatorError, toolchain
from ..simulator.chips import DEFAULT_CHIP, find_chip
from . import tables
from .doctor import findings
from .errors import CubeloomError, to_stderr
from .generate import generate, unchecked
from .listing import expanded, listing
from .project import Project, find_folders, lock, write_files
from .record import is_own, report_copies
from .scaffold import start_family
from .stamp import Stamp
from .targets import ALL_TARGETS, TARGETS

_IF_SUPPORTED = "succeed, with a note, on a machine that cannot have the Ascend toolchain"


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def _shape(text: str) -> dict[str, int]:
    pairs = [pair.partition("=") for pair in text.split(",")]
    if not all(sign for _, sign, _ in pairs):
        raise argparse.ArgumentTypeError(f"expected name=size,name=size, got {text!r}")
    return {name.strip(): _count(size.strip()) for name, _, size in pairs}


def _chip(text: str) -> str:
    try:
        return find_chip(text).name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("chip: ")) from None


def _explain_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("names", nargs=1, metavar="OPERATOR", help="an operator, or a family for its first")
    command.add_argument("--shape", type=_shape, default={}, metavar="NAME=SIZE,...", help="sizes other than the usual")
    command.add_argument("--backend", choices=toolchain.BACKENDS, default=toolchain.DEFAULT_BACKEND)
    command.add_argument("--chip", type=_chip, default=DEFAULT_CHIP, help=f"default: {DEFAULT_CHIP}")
    command.add_argument(
        "--ir", nargs="?", const="", metavar="PASS", help="instead, show the Tile IR after a pass (default: the last)"
    )
    command.add_argument("--kernel", metavar="NAME", help="with --ir: only this kernel")
    command.add_argument("--target", choices=sorted(ALL_TARGETS), default="ascend", help="with --ir")
    command.add_argument("--html", type=Path, metavar="FILE", help="also write a page with timelines and memory maps")
    command.add_argument("--trace", type=Path, metavar="FILE", help="also write a trace for Perfetto")


def _device_options(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("on a device, with a report")
    group.add_argument("--device", choices=("npu", "cuda", "cpu"), help="cpu is the virtual chip")
    group.add_argument("--time-limit", type=_count, default=900, metavar="SECONDS", help="for each step (default: 900)")
    report = Path("cubeloom-report.json")
    group.add_argument("--report", type=Path, default=report, metavar="FILE", help=f"default: {report}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cubeloom", description="Generate, check, tune and time Triton kernels.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in {
        "gen": "generate kernels and wrappers; new variants are tuned and checked first",
        "check": "run a small case of each operator against its reference",
        "tune": "search sizes for the variants, record them in tuning.json and generate",
        "bench": "time each operator: modelled for Ascend, measured on a GPU or NPU",
        "explain": "show how an operator's Ascend kernels are built, and what bounds them",
    }.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument(
            "--specs", type=Path, metavar="DIR", help="the folder of families (default: ./specs, or the installed one)"
        )
        command.add_argument(
            "--out", type=Path, metavar="DIR", help="the generated package (default: generated, beside the specs)"
        )
        if name == "gen":
            command.add_argument(
                "--check", action="store_true", help="write nothing, and fail if anything is out of date"
            )
            command.add_argument(
                "--force", action="store_true", help="replace generated files that were edited, and keep copies"
            )
            continue
        if name == "explain":
            _explain_options(command)
            continue
        command.add_argument("names", nargs="*", metavar="OPERATOR", help="operators or families (default: all)")
        command.add_argument("--target", choices=TARGETS, default="ascend")
        command.add_argument("--json", action="store_true", help="print the results as JSON")
        use = "tune only the variants with these sizes" if name == "tune" else "sizes to use in place of the usual ones"
        command.add_argument("--shape", type=_shape, default={}, metavar="NAME=SIZE,...", help=use)
        if name == "tune":
            command.add_argument("--trials", type=_count, default=32, help="sizes to try for each kernel (default: 32)")
            search = "search leads, rings and tile loops too, and print the best schedules; writes nothing"
            command.add_argument("--schedules", action="store_true", help=search)
            command.add_argument("--kernel", action="append", default=[], help="with --schedules: only this one")
            continue
        command.add_argument("--variants", action="store_true", help="every variant, not only the typical shape")
        command.add_argument(
            "--backend",
            action="append",
            choices=toolchain.BACKENDS,
            help=f"may be repeated (default: {toolchain.DEFAULT_BACKEND})",
        )
        command.add_argument("--chip", type=_chip, default=DEFAULT_CHIP, help=f"default: {DEFAULT_CHIP}")
        command.add_argument("--dtype", choices=("bf16", "f16", "f32"), help="the working type (default: its first)")
        _device_options(command)
        if name == "check":
            command.add_argument(
                "--vector-cores", type=int, choices=(1, 2), default=2, help="1 is triton-ascend 3.2.0's mode"
            )
            command.add_argument("--quick", action="store_true", help="only the usual call of each family")
            command.add_argument("--if-supported", action="store_true", help=_IF_SUPPORTED)
            command.add_argument("--script", type=Path, metavar="FILE", help="run this Triton-Ascend script instead")
    command = commands.add_parser(
        "expand", help="print a spec with its derived kernels, stages, schedules and backward"
    )
    command.add_argument("name", metavar="OPERATOR", help="an operator or a family; the family's whole spec is printed")
    command.add_argument("--specs", type=Path, metavar="DIR", help="default: ./specs, or the installed one")
    command = commands.add_parser("new", help="start a family, with a spec of plain maths")
    command.add_argument("name", metavar="NAME", help="of the folder, and of its operator")
    command.add_argument("--specs", type=Path, default=Path("specs"), metavar="DIR", help="default: ./specs")
    commands.add_parser("doctor", help="report what is installed, and what will work")
    command = commands.add_parser("toolchain", help="install Huawei's compiler, or show where it is")
    command.add_argument("action", nargs="?", choices=("install", "status"), default="status")
    command.add_argument("--if-supported", action="store_true", help=_IF_SUPPORTED)
    return parser


def _toolchain(options: argparse.Namespace) -> int:
    if options.action == "install":
        toolchain.install(to_stderr)
        return 0
    toolchain.require()
    backends = ", ".join(toolchain.BACKENDS)
    print(f"triton-ascend {toolchain.FRONT_END} and ascendnpu-ir {backends} are in {toolchain.root()}")
    return 0


def _gen(specs: Path, out: Path, force: bool) -> int:
    changed: list[Path] = []
    if not (stamp := Stamp(specs, out)).holds():
        project = Project(specs, out, stamp.settled())
        to_stderr(f"generating {', '.join(source.family.name for source in project.unsettled or project.sources)}")
        changed = generate(project, to_stderr, force)
        report_copies(changed, out, to_stderr)
        changed = [path for path in changed if not is_own(path, out)]
        if not any(map(unchecked, project.unsettled)):
            stamp.renew()
    print("\n".join(f"{'wrote' if path.exists() else 'removed'} {path}" for path in changed) or f"{out} is up to date")
    return 0


def _check_generated(project: Project) -> int:
    to_stderr("comparing the generated package with the specs")
    stale = [f"{path} is out of date" for path in project.changes() if not is_own(path, project.out)]
    if not toolchain.obstacle():
        stale += [
            f"{variant.where}: {variant.name} is not tuned and checked"
            for source in project.sources
            for variant in unchecked(source)
        ]
    if stale:
        raise CubeloomError("\n".join([*stale, "run `cubeloom gen`"]))
    print(f"{project.out} is up to date")
    return 0


def _explain(project: Project, options: argparse.Namespace) -> int:
    if options.ir is not None:
        if options.html or options.trace:
            raise CubeloomError("--ir: runs nothing, so it takes no --html or --trace")
        (source,) = project.select(options.names)
        print(listing(source, options.names[0], options.target, options.ir, options.kernel))
        return 0
    if options.kernel or options.target != "ascend":
        raise CubeloomError("--kernel and --target go with --ir")
    from . import commands, explain  # loads torch

    explanation = commands.run_explain(project, options)
    views = ((options.html, explain.as_html), (options.trace, explain.as_trace))
    write_files(files := {path: view(explanation) for path, view in views if path})
    for path in files:
        to_stderr(f"wrote {path}")
    print(explain.as_text(explanation))
    return 0


def _script(options: argparse.Namespace) -> int:
    from .trials.script import check_script  # loads torch

    if options.names or options.shape or options.variants or options.target != "ascend" or options.device:
        raise CubeloomError("--script: runs the file on the virtual chip, so it takes no operator, shape or device")
    backends = options.backend or [toolchain.DEFAULT_BACKEND]
    rows = [check_script(options.script, options.chip, backend, options.vector_cores) for backend in backends]
    lines = [line for row in rows for line in tables.script(row)]
    failures = [f"FAILED on back end {row['backend']}: {failure}" for row in rows for failure in row["failures"]]
    warnings = [f"warning on back end {row['backend']}: {warning}" for row in rows for warning in row["warnings"]]
    clean = f"no faults, {len(warnings)} warning{'s' * (len(warnings) > 1)}" if warnings else "no faults"
    text = [*([tables.table(lines)] if lines else []), *warnings, *(failures or [clean])]
    print(json.dumps(rows, indent=1) if options.json else "\n".join(text))
    return int(bool(failures))


def _run(project: Project, options: argparse.Namespace) -> int:
    from . import commands  # loads torch

    if device := getattr(options, "device", None):
        if options.target == "cuda" and device != "cuda":
            raise CubeloomError(f"--device: {device} runs the Ascend kernels, so leave out `--target cuda`")
        if options.report.is_dir():
            raise CubeloomError(f"--report: {options.report} is a folder")
    rows, at_once = [], getattr(options, "quick", False) and not options.json
    for row in getattr(commands, f"run_{options.command}")(project, options, to_stderr):
        rows.append(row)
        if at_once:
            print(tables.family_line(row), flush=True)
    if options.json:
        print(json.dumps(rows, indent=1))
    elif getattr(options, "schedules", False):
        print("\n\n".join(map(tables.schedule, rows)))
    elif options.command != "check":
        print(tables.table([line for row in rows for line in getattr(tables, options.command)(row)]))
    elif not at_once:
        print(tables.checks(rows))
    if device:
        to_stderr(f"wrote {options.report}")
    return int(any(row.get("failures") for row in rows))


@contextmanager
def _unwinding_at_sigterm() -> Iterator[None]:
    """So that compilers are stopped and temporary files removed, as after Ctrl-C."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if getattr(options, "if_supported", False) and toolchain.missing() and (obstacle := toolchain.obstacle()):
        to_stderr(f"{obstacle}. Generation works without it; tuning and running on CPU tensors do not.")
        return 0
    try:
        if options.command == "toolchain":
            return _toolchain(options)
        if options.command == "doctor":
            print(tables.table([{"what": name, "found": finding} for name, finding in findings()]))
            return 0
        if options.command == "new":
            print(f"wrote {start_family(options.specs, options.name)}")
            return 0
        if options.command == "expand":
            (source,) = Project(*find_folders(options.specs, None)).select([options.name])
            print(expanded(source), end="")
            return 0
        if getattr(options, "script", None):
            return _script(options)
        specs, out = find_folders(options.specs, options.out)
        if options.command == "gen" and options.check:
            return _check_generated(Project(specs, out))
        if options.command == "explain":
            return _explain(Project(specs, out), options)
        with _unwinding_at_sigterm(), lock(out, to_stderr) if options.command in ("gen", "tune") else nullcontext():
            return _gen(specs, out, options.force) if options.command == "gen" else _run(Project(specs, out), options)
    except (CubeloomError, SimulatorError, OSError) as error:
        to_stderr(str(error))
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
