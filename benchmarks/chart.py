"""Draw the README's chart from the times that `compare.py --save` wrote."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

CELLS = {"lstm": "LSTM", "gru": "GRU", "lnlstm": "layer-norm LSTM, written in a block"}
MODES = {"infer": "forward", "train": "forward and backward"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("times", type=Path)
parser.add_argument("picture", type=Path)
args = parser.parse_args()
results = json.loads(args.times.read_text())

figure, panels = plt.subplots(1, 2, figsize=(10, 3.4), sharey=True, layout="constrained")
for panel, (mode, title) in zip(panels, MODES.items(), strict=True):
    for place, (cell, label) in enumerate(CELLS.items()):
        ratios = {each["workload"]: each["ratio"] for each in results if (each["cell"], each["mode"]) == (cell, mode)}
        heights = np.array(list(ratios.values()))
        bars = panel.bar(np.arange(len(ratios)) + 0.28 * (place - 1), heights - 1, 0.27, bottom=1, label=label)
        panel.bar_label(bars, [f"{ratio:.1f}" for ratio in heights], fontsize=8)
    panel.axhline(1, color="black", linewidth=0.8)
    panel.set(title=title, yscale="log", xticks=range(len(ratios)), xticklabels=list(ratios), ylim=(0.3, 24))
    panel.set_yticks([0.5, 1, 2, 4, 8, 16], ["0.5x", "1x", "2x", "4x", "8x", "16x"])
    panel.minorticks_off()
panels[0].set_ylabel("speed over the fastest peer")
panels[0].legend(fontsize=8, loc="upper left", frameon=False)
figure.savefig(args.picture, dpi=110)
