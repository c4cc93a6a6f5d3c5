"""Draws speed.svg from the README's table of run times: `python docs/speed_chart.py`."""

import io
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PICTURE = Path(__file__).with_name("speed.svg")
README = PICTURE.parents[1] / "README.md"
# Keep text as text, and make the output reproducible.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "font.size": 9}


@matplotlib.rc_context(STYLE)
def draw_chart():
    """Return an SVG bar chart with one pair of bars per row of the table."""
    rows = re.findall(r"^\| (.+?) \| ([\d.]+) s,.+?\| ([\d.]+) s,", README.read_text(), re.M)
    figure = Figure(figsize=(7.5, 0.8 * len(rows)), layout="constrained")
    for axes, (title, *times) in zip(figure.subplots(len(rows), sharex=True), rows, strict=True):
        bars = axes.barh([1, 0], list(map(float, times)), color=["#2563eb", "#94a3b8"])
        axes.bar_label(bars, [f"foldwise, {times[0]} s", f"scikit-learn, {times[1]} s"], padding=4)
        axes.set_title(title.replace("`", ""), loc="left", size=9, weight="bold", pad=3)
        axes.set_axis_off()
    figure.savefig(output := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return output.getvalue()


if __name__ == "__main__":
    PICTURE.write_text(draw_chart())
