"""Draws `PANELS OUTPUT`: a panel of bars for each title in a JSON object of {title: {server: CPU-µs}}."""

import json
import sys

import matplotlib as mpl

mpl.use("agg")
mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gruserve", "font.size": 10})

from matplotlib import pyplot  # noqa: E402

panels = json.loads(sys.argv[1])
heights = [len(bars) + 1 for bars in panels.values()]
figure, column = pyplot.subplots(
    len(panels), squeeze=False, figsize=(8, 0.32 * sum(heights) + 0.6), height_ratios=heights, layout="constrained"
)
for axes, (title, bars) in zip(column[:, 0], panels.items(), strict=True):
    names = sorted(bars, key=bars.get, reverse=True)
    colours = ["#1f6feb" if name.startswith("gruserve") else "#afb8c1" for name in names]
    drawn = axes.barh(names, [bars[name] for name in names], color=colours)
    axes.bar_label(drawn, fmt=lambda value: f"{value:,.0f}" if value >= 100 else f"{value:.1f}", padding=3)
    axes.set_title(title, loc="left", fontweight="bold", fontsize=10)
    axes.set_xticks([])
    axes.margins(x=0.1)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
figure.supxlabel("Server CPU in µs; shorter is better", fontsize=10)
figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None} if sys.argv[2].endswith(".svg") else None)
