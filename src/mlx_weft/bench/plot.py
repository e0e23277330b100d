"""A comparison as an SVG: a panel of bars for each figure, and the sweep as lines."""

from collections.abc import Iterator
from html import escape
from math import ceil

from mlx_weft.bench.results import Comparison, Result, Series
from mlx_weft.bench.table import number
from mlx_weft.bench.workloads import SWEEP_CLIENTS

COLOURS = ("#4f46e5", "#d97706", "#0d9488", "#db2777", "#64748b", "#65a30d")
COLUMNS, MARGIN, PANEL_WIDTH, BAR_LENGTH, BAR_PITCH, SWEEP_HEIGHT = 3, 24, 300, 210, 22, 200
WIDTH = 2 * MARGIN + COLUMNS * PANEL_WIDTH


def plot(comparison: Comparison) -> str:
    results, rows = comparison.results, comparison.rows()
    contests = [label for label, row in rows.items() if row.better and row.workload != "sweep"]
    sweep = [label for label, row in rows.items() if row.workload == "sweep"]
    panel_height = 58 + BAR_PITCH * len(results)

    shapes = [_at(MARGIN, 34, _legend(results))]
    for index, label in enumerate(contests):
        row, column = divmod(index, COLUMNS)
        panel = _bars(label, rows[label], results)
        shapes.append(_at(MARGIN + column * PANEL_WIDTH, 74 + row * panel_height, panel))
    bottom = 74 + ceil(len(contests) / COLUMNS) * panel_height
    if sweep:
        shapes.append(_at(MARGIN, bottom, _sweep(sweep, results)))
        bottom += SWEEP_HEIGHT + 76
    shapes.append(_text(MARGIN, bottom, comparison.machine, "note"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + MARGIN}">\n'
        "<style>text{font:13px system-ui,sans-serif;fill:#1e293b}"
        ".title{font-weight:600}.note{font-size:11px;fill:#64748b}</style>\n"
        '<rect width="100%" height="100%" fill="#fff"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _legend(results: list[Result]) -> Iterator[str]:
    x = 0
    for index, result in enumerate(results):
        yield f'<circle cx="{x + 6}" cy="-4" r="6" fill="{_colour(index)}"/>'
        yield _text(x + 18, 0, result.name, "title")
        x += 44 + 8 * len(result.name)


def _bars(label: str, kind: Series, results: list[Result]) -> Iterator[str]:
    """A bar is the median, and the line on it runs from the least to the most."""
    yield _text(0, 0, label, "title")
    yield _text(0, 15, f"{kind.unit}, {kind.better} is better", "note")
    scale = BAR_LENGTH / _largest([label], results)
    for index, result in enumerate(results):
        if series := result.figures.get(label):
            y = 24 + index * BAR_PITCH
            least, most = min(series.values) * scale, max(series.values) * scale
            size = f'width="{series.median * scale:.1f}" height="16"'
            yield f'<rect y="{y}" {size} rx="2" fill="{_colour(index)}"/>'
            yield f'<path d="M{least:.1f} {y + 8}H{most:.1f}" stroke="#0f172a"/>'
            yield _text(most + 6, y + 13, number(series.median))


def _sweep(labels: list[str], results: list[Result]) -> Iterator[str]:
    yield _text(0, 0, "sweep", "title")
    yield _text(0, 15, "tok/s by the number of clients", "note")
    floor, scale = SWEEP_HEIGHT + 30, SWEEP_HEIGHT / _largest(labels, results)
    xs = [20 + index * (WIDTH - 160) / (len(labels) - 1) for index in range(len(labels))]
    for x, clients in zip(xs, SWEEP_CLIENTS, strict=True):
        yield f'<path d="M{x} 30V{floor}" stroke="#e2e8f0"/>'
        yield _text(x - 4, floor + 16, str(clients), "note")
    yield f'<path d="M{xs[0]} {floor}H{xs[-1]}" stroke="#94a3b8"/>'
    for index, result in enumerate(results):
        if labels[0] in result.figures:
            values = [result.figures[label].median for label in labels]
            points = [(x, floor - value * scale) for x, value in zip(xs, values, strict=True)]
            line = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
            stroke = f'stroke="{_colour(index)}" stroke-width="2.5"'
            yield f'<polyline points="{line}" fill="none" {stroke}/>'
            for (x, y), value in zip(points, values, strict=True):
                yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{_colour(index)}"/>'
                yield _text(x + 7, y + 15, number(value), "note")


def _largest(labels: list[str], results: list[Result]) -> float:
    found = (each.figures[label] for each in results for label in labels if label in each.figures)
    return max(max(series.values) for series in found) or 1.0


def _colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{style}">{escape(words)}</text>'


def _at(x: float, y: float, shapes: Iterator[str]) -> str:
    return f'<g transform="translate({x} {y})">{"".join(shapes)}</g>'
