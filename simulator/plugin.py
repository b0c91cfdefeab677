"""`pytest -p cubeloom.simulator.plugin` runs tests that were written for an NPU on the virtual chip."""

import warnings
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import pytest

from . import toolchain
from .chips import DEFAULT_CHIP
from .errors import Fault, SimulatorError

_settings = pytest.StashKey[dict[str, Any]]()


class SimulatorWarning(UserWarning):
    """A `KernelWarning`, for pytest's summary and its `-W` filters."""


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("cubeloom", "the virtual Ascend chip").addoption
    add("--npu-chip", default=DEFAULT_CHIP, help="the chip (default: %(default)s)")
    add(
        "--npu-backend",
        default=toolchain.DEFAULT_BACKEND,
        choices=toolchain.BACKENDS,
        help="the release of ascendnpu-ir",
    )
    add("--npu-vector-cores", type=int, default=2, choices=(1, 2), help="1 stands for triton-ascend 3.2.0")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may import torch_npu, so the stand-in comes first."""
    from .script import npu_stand_in
    from .session import simulate

    given, held = early_config.known_args_namespace, ExitStack()
    settings = {"chip": given.npu_chip, "backend": given.npu_backend, "vector_cores": given.npu_vector_cores}
    early_config.add_cleanup(held.close)
    early_config.stash[_settings] = settings
    try:
        held.enter_context(simulate(**settings))
        held.enter_context(npu_stand_in())
    except (SimulatorError, ValueError) as error:
        raise pytest.UsageError(str(error)) from None


def pytest_report_header(config: pytest.Config) -> str:
    return "cubeloom: a virtual {chip}, back end {backend}".format(**config.stash[_settings])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    from .session import simulate

    with simulate(**item.config.stash[_settings]):
        return (yield)


def _judge(report: pytest.TestReport | pytest.CollectReport, raised: BaseException | None) -> None:
    """A fault fails its test even if the test caught it, unless the real driver raises that error too."""
    from .session import current

    run = current()
    faults, noted = list(run.faults), run.warnings
    run.faults.clear()
    run.noted.clear()
    hidden: list[Fault] = [fault for fault in faults if fault is not raised and not fault.raised_as]
    if hidden:
        text = "\n".join(f"{type(fault).__name__}: {fault}" for fault in hidden)
        if report.failed:
            report.sections.append(("faults on the virtual chip", text))
        else:
            report.outcome, report.longrepr = "failed", f"The test caught what a real chip would not report:\n{text}"
            vars(report).pop("wasxfail", None)
    for warning in noted:
        try:
            text = f"kernel `{warning.kernel}`: {warning.problem}"
            warnings.warn_explicit(text, SimulatorWarning, *warning.site)
        except SimulatorWarning:  # a filter has made it an error
            if not report.failed:
                report.outcome, report.longrepr = "failed", f"SimulatorWarning: {warning}"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    _judge(report, call.excinfo.value if call.excinfo else None)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    _judge(report, None)
    return report
