"""The command line and the summary of the benchmarks that price a shortcut on random shapes."""

import argparse
import statistics
from collections.abc import Sequence

import torch


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=16)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU to run on")
    return args


def summary(costs: Sequence[float]) -> str:
    return f"geometric mean {statistics.geometric_mean(costs):.3f}, worst {max(costs):.3f}"
