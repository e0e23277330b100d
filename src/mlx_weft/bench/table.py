"""A comparison as a Markdown table, aligned so that it also reads well in a terminal."""

from mlx_weft.bench.results import Comparison, Series


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def table(comparison: Comparison) -> str:
    results = comparison.results
    rows = [["", *(result.name for result in results), f"{results[0].name} vs best peer"]]
    for label, kind in comparison.rows().items():
        cells = [_cell(result.figures.get(label)) for result in results]
        ratio = comparison.ratio(label)
        caveat = "" if comparison.is_fair(kind.workload) else " (unequal work)"
        rows.append([f"{label} ({kind.unit})", *cells, f"{ratio:.2f}x{caveat}" if ratio else ""])
    if len(results) == 1:
        rows = [row[:-1] for row in rows]

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]

    notes = [f"Median (least to most) of {comparison.runs}. {comparison.machine}."]
    if problems := comparison.problems():
        notes += ["", *(f"- {problem}" for problem in problems)]
    elif len(results) > 1:
        notes.append("All servers did the same work. Above 1x, the first server is the better.")
    return "\n".join([*lines, "", *notes]) + "\n"


def _cell(series: Series | None) -> str:
    if series is None:
        return "-"
    if len(series.values) == 1:
        return number(series.median)
    return f"{number(series.median)} ({number(min(series.values))} to {number(max(series.values))})"
