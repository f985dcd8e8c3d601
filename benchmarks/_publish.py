"""Putting results into the README and the docs, between `<!-- name -->` and `<!-- /name -->`."""

import re
from pathlib import Path

from benchmarks import _report

ROOT = Path(__file__).parents[1]
PERFORMANCE = ROOT / "docs" / "reference" / "performance.md"

_CHARTED = ("hotloop", "JAX", "SBX", "Inductor, whole step", "torch eager", "Stable-Baselines3")
_COLOURS = ("#d9480f", "#1c7ed6", "#74c0fc", "#495057", "#868e96", "#ced4da")


def replace_block(name: str, text: str, page: Path = PERFORMANCE) -> None:
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    new, count = re.subn(
        f"{start}.*?{end}", lambda _: f"{start}\n{text}\n{end}", page.read_text(), flags=re.S
    )
    if count != 1:
        raise SystemExit(f"{page} needs one block from {start} to {end}.")
    page.write_text(new)


def updates(results: _report.Results, peak: float, setting: str) -> None:
    replace_block("updates", f"{_report.table(results, peak)}\n\n{setting}")
    peers = ("JAX", ("torch", "Inductor"))
    rows = [
        [name, *(f"{_report.speed_over(result.times, peer):.1f}×" for peer in peers)]
        for name, result in results.items()
    ]
    headings = ["Workload", "Speed ÷ JAX's", "÷ the fastest form of torch"]
    replace_block("speed", _report.markdown(headings, rows), ROOT / "README.md")
    _chart(results, ROOT / "docs" / "images" / "speed.png")


def zoo(results: _report.Results, peak: float, setting: str) -> None:
    replace_block("zoo", f"{_report.zoo(results, peak)}\n\n{setting}")
    leads = sorted(_report.leads(results).items(), key=lambda pair: pair[1])
    rows = [[name, f"{lead:.1f}×"] for name, lead in leads]
    table = _report.markdown(["Model", "Speed ÷ best peer's"], rows)
    replace_block("zoo", f"{_report.range_of_leads(results)}\n\n{table}", ROOT / "README.md")


def _chart(results: _report.Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.4), layout="constrained")
    figure.suptitle("Thousands of steps per second (more is better)")
    for panel, (workload, result) in zip(figure.subplots(2, 3).flat, results.items(), strict=True):
        times = result.times
        shown = [pair for pair in zip(_CHARTED, _COLOURS, strict=True) if pair[0] in times]
        own = {
            name: _report.fastest(times, name) if name != "hotloop" else times[name]
            for name, _ in shown
        }
        rates = [1e3 / _report.median(each) for each in own.values()]
        bars = panel.barh(list(own), rates, color=[colour for _, colour in shown])
        panel.bar_label(bars, fmt="{:.3g}", padding=2, fontsize=9)
        panel.set(title=workload, xlim=(0, 1.25 * max(rates)), xticks=[])
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)
