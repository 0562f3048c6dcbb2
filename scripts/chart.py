#!/usr/bin/env python3
"""Draws the grid from the output of `cargo bench --bench compare`.

    scripts/chart.py docs/speed.svg < docs/performance.md

Needs matplotlib.
"""

import itertools
import sys

import matplotlib.pyplot as plt

PEER = "governor"
COLOURS = {
    "Fixed batch": "#08519c",
    "Fixed": "#3182bd",
    "Limiter batch": "#006d2c",
    "Limiter": "#74c476",
    "governor, ahash": "#969696",
}


def read_grid(lines: list[str]) -> dict[str, dict[str, float]]:
    """The time of each contender in each row of the table under the grid's heading."""
    after = itertools.dropwhile(lambda line: not line.startswith("### The grid"), lines)
    table = itertools.dropwhile(lambda line: not line.startswith("|"), after)
    rows = [
        [cell.strip() for cell in line.strip().strip("|").split("|")]
        for line in itertools.takewhile(lambda line: line.startswith("|"), table)
    ]
    if not rows:
        sys.exit("the input has no table under a heading `### The grid`")
    return {
        label: dict(zip(rows[0][1:], map(float, times)))
        for label, *times in rows[2:]
        if not label.startswith("**")
    }


def draw(grid: dict[str, dict[str, float]], path: str) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dripgate"})
    figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    for (name, colour), marker in zip(COLOURS.items(), "sosoD"):
        ratios = [times[PEER] / times[name] for times in grid.values()]
        axes.plot(ratios, list(grid), marker, color=colour, label=name)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 4, 8, 16], ["0.5x", "1x", "2x", "4x", "8x", "16x"])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.set_xlabel("speed against governor as it comes (right is faster)")
    figure.legend(loc="outside upper center", ncols=len(COLOURS), frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    draw(read_grid(sys.stdin.readlines()), sys.argv[1])
