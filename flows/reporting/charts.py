"""Small SVG charts for a run's report, as Markdown images with data URLs.

They are drawn without matplotlib, which would add 0.5 s and 47 MB to each job that has a chart.
"""

import math
from base64 import b64encode
from collections.abc import Callable, Sequence
from html import escape

# In pixels.
_WIDTH, _MARGIN, _TOP, _ROW_HEIGHT = 720, 30, 44, 24
_DATA_COLOR, _GRID_COLOR = "#2563eb", "#e2e8f0"
_MAX_POINTS = 200
_MAX_LABEL_LENGTH = 46

#: Maps a data value to a pixel coordinate.
type _Scale = Callable[[float], float]


def draw_curve(title: str, points: Sequence[tuple[float, float]]) -> str:
    """Return a line chart of the `(x, y)` `points`, or "" if no y is finite."""
    if not (points := [point for point in points if math.isfinite(point[1])]):
        return ""
    points = points[:: -math.ceil(len(points) / _MAX_POINTS)]  # reversed, to keep the last point
    left, bottom = 70, 270
    scale_x, x_ticks = _make_axis([x for x, _ in points], left, _WIDTH - _MARGIN)
    scale_y, y_ticks = _make_axis([y for _, y in points], bottom, _TOP)
    shapes = _draw_x_grid(scale_x, x_ticks, bottom)
    for tick in y_ticks:
        shapes += _draw_line(left, scale_y(tick), _WIDTH - _MARGIN, scale_y(tick), _GRID_COLOR)
        shapes += _draw_text(left - 8, scale_y(tick) + 4, _format_tick(tick), "end")
    path = " ".join(f"{scale_x(x):.0f},{scale_y(y):.1f}" for x, y in points)
    shapes += f'<polyline points="{path}" fill="none" stroke="{_DATA_COLOR}" stroke-width="2"/>'
    shapes += _draw_marker(scale_x(points[0][0]), scale_y(points[0][1]))
    return _to_markdown_image(title, bottom, shapes)


def draw_ranking(title: str, rows: Sequence[tuple[str, float, float]]) -> str:
    """Return an error bar chart of the `(label, mean, std)` `rows`, or "" if none is finite."""
    if not (rows := [row for row in rows if math.isfinite(row[1] + row[2])]):
        return ""
    labels = [_truncate_label(label) for label, _, _ in rows]
    left, bottom = 24 + 7.2 * max(map(len, labels)), _TOP + _ROW_HEIGHT * len(rows)
    bounds = [mean + sign * std for _, mean, std in rows for sign in (-1, 1)]
    scale_x, ticks = _make_axis(bounds, left, _WIDTH - _MARGIN)
    shapes = _draw_x_grid(scale_x, ticks, bottom)
    for index, (label, (_, mean, std)) in enumerate(zip(labels, rows, strict=True)):
        y = _TOP + _ROW_HEIGHT * (index + 0.5)
        shapes += _draw_text(left - 10, y + 4, label, "end") + _draw_marker(scale_x(mean), y)
        shapes += _draw_line(scale_x(mean - std), y, scale_x(mean + std), y, _DATA_COLOR)
    return _to_markdown_image(title, bottom, shapes)


def _make_axis(values: Sequence[float], start: float, end: float) -> tuple[_Scale, list[float]]:
    """Return a scale onto the pixels `start` to `end`, and round ticks that enclose `values`."""
    low, high = min(values), max(values)
    min_step = max(high - low, abs(high) * 1e-4, 1e-12) / 4
    power = 10.0 ** math.floor(math.log10(min_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)
    first = math.floor(low / step)
    ticks = [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)]
    return lambda x: start + (end - start) * (x - ticks[0]) / (ticks[-1] - ticks[0]), ticks


def _draw_x_grid(scale_x: _Scale, ticks: Sequence[float], bottom: float) -> str:
    return "".join(
        _draw_line(scale_x(tick), _TOP, scale_x(tick), bottom, _GRID_COLOR)
        + _draw_text(scale_x(tick), bottom + 18, _format_tick(tick), "middle")
        for tick in ticks
    )


def _format_tick(value: float) -> str:
    return f"{value / 1e6:g}M" if 1e6 <= abs(value) < 1e10 else f"{value:,g}"


def _truncate_label(label: str) -> str:
    label = "".join(character if character.isprintable() else " " for character in label)
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…"


def _draw_line(x1: float, y1: float, x2: float, y2: float, color: str) -> str:
    return f'<path d="M{x1:.0f} {y1:.0f}L{x2:.0f} {y2:.0f}" stroke="{color}"/>'


def _draw_marker(x: float, y: float) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{_DATA_COLOR}"/>'


def _draw_text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def _to_markdown_image(title: str, bottom: int, shapes: str) -> str:
    y_max = bottom + _MARGIN
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y_max}" width="{_WIDTH}" '
        f'height="{y_max}" font-family="sans-serif" font-size="12" fill="#1e293b">'
        f'<rect width="100%" height="100%" fill="white"/><g font-size="14" font-weight="bold">'
        f"{_draw_text(_WIDTH / 2, 24, title, 'middle')}</g>{shapes}</svg>"
    )
    return f"![{title}](data:image/svg+xml;base64,{b64encode(svg.encode()).decode()})"
