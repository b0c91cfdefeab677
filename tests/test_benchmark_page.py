"""The benchmark page shows the stored results."""

import importlib

from helpers import ROOT


def test_the_table_is_made_from_the_stored_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    page = importlib.import_module("page")
    assert page.page() == page.PAGE.read_text(), "run `make benchmark-page`"
    assert len(page.chart().axes) == 2

    results = {target: page.stored(target) for target in ("ascend", "cuda")}
    results["cuda"]["Sparse attention, K640 D512"]["forward"]["ms"] *= 10
    monkeypatch.setattr(page, "stored", results.get)
    assert page.page() != page.PAGE.read_text() and page.page().count("**0.") > page.PAGE.read_text().count("**0.")
