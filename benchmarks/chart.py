"""Draws the results of gemm.py or jobs.py as a bar for each case. It needs `matplotlib`.

python benchmarks/chart.py RESULTS.json CHART.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

OURS, FALLBACK, QUACK = "#2a6fbb", "#a9b0b8", "#d9822b"


def _cases(results: dict[str, Any]) -> list[dict[str, Any]]:
    if "cases" in results:
        return [x | {"name": f"{x['name']} ({x['group']})"} for x in results["cases"]]
    return [
        {"name": name, "backend_ran": "ours", "backend_ratio": job["speedup"], "quack_ratio": None}
        for name, job in sorted(results["jobs"].items(), key=lambda pair: -pair[1]["speedup"])
    ]


@rc_context({"svg.fonttype": "none"})
def draw(results: dict[str, Any], path: Path) -> None:
    cases = _cases(results)[::-1]
    figure = Figure(figsize=(7.5, 1.4 + 0.27 * len(cases)), layout="constrained")
    axes = figure.subplots()
    axes.set_yticks(range(len(cases)), [each["name"] for each in cases])
    for label, colour, is_baseline in (
        ("our kernel", OURS, False),
        ("left to the baseline", FALLBACK, True),
    ):
        rows = [i for i, x in enumerate(cases) if (x["backend_ran"] == "baseline") == is_baseline]
        if rows:
            ratios = [cases[i]["backend_ratio"] for i in rows]
            bars = axes.barh(rows, ratios, color=colour, label=label)
            padding, ink = (-26, "white") if "cases" in results else (3, "black")
            axes.bar_label(bars, fmt="%.2f", padding=padding, color=ink)
    if quack := [(x["quack_ratio"], i) for i, x in enumerate(cases) if x["quack_ratio"]]:
        axes.scatter(*zip(*quack, strict=True), color=QUACK, marker="D", label="QuACK", zorder=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("speed through torch.compile, as a multiple of the baseline's best")
    axes.set_title(results["setup"])
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    if "cases" in results:
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    args = parser.parse_args()
    draw(json.loads(args.results.read_text()), args.chart)


if __name__ == "__main__":
    main()
