"""Draws a task graph as SVG. As in the paper, train tasks have round corners, apply tasks square.

Each task is in the column after its last dependency. Graphviz would need a system package or a 110 MB
wheel, and its layout can take minutes for a few hundred nodes.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape

from foldwise.flows.planning.tasks import APPLY_METHODS, Task

# In pixels.
_ROW_HEIGHT, _BOX_HEIGHT, _COLUMN_GAP, _CHARACTER_WIDTH = 34, 24, 44, 6.7


def draw_graph(graph: Mapping[Task, Sequence[Task]]) -> str:
    """Return the SVG of `graph`, which maps tasks to their dependencies in topological order."""
    columns: dict[Task, int] = {}
    tasks_by_column: defaultdict[int, list[Task]] = defaultdict(list)
    for task, dependencies in graph.items():
        columns[task] = max((columns[dependency] + 1 for dependency in dependencies), default=0)
        tasks_by_column[columns[task]].append(task)
    row_count = max(map(len, tasks_by_column.values()))
    widths: list[float] = []
    bounds: dict[Task, tuple[float, float, float]] = {}  # left edge, top edge and width
    for column, tasks in tasks_by_column.items():
        left = sum(widths) + _COLUMN_GAP * column + 10
        widths.append(max(len(task.name) for task in tasks) * _CHARACTER_WIDTH + 16)
        for row, task in enumerate(tasks):
            bounds[task] = left, (row + (row_count - len(tasks)) / 2) * _ROW_HEIGHT + 10, widths[-1]
    edges = boxes = ""
    for task, dependencies in graph.items():
        x, y, width = bounds[task]
        for left, top, source_width in (bounds[parent] for parent in dependencies):
            x1, y1, y2 = left + source_width, top + _BOX_HEIGHT / 2, y + _BOX_HEIGHT / 2
            curve = f"{x1 + 24:.0f} {y1:.0f} {x - 24:.0f} {y2:.0f} {x:.0f} {y2:.0f}"
            edges += f'<path d="M{x1:.0f} {y1:.0f}C{curve}"/>'
        is_apply = task.operation in ("scan", "split", *APPLY_METHODS)
        radius, color = (0, "#eef2f7") if is_apply else (12, "#dcefdc")
        boxes += (
            f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{_BOX_HEIGHT}" rx="{radius}" '
            f'fill="{color}" stroke="#556"/>'
            f'<text x="{x + 8:.0f}" y="{y + 16:.0f}">{escape(task.name)}</text>'
        )
    x_max, y_max = sum(widths) + _COLUMN_GAP * len(widths) - 24, row_count * _ROW_HEIGHT + 10
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{x_max:.0f}" height="{y_max}" '
        'font-family="monospace" font-size="11"><rect width="100%" height="100%" fill="white"/>'
        f'<g fill="none" stroke="#99a">{edges}</g>{boxes}</svg>'
    )
