"""Results as Markdown tables. A row appears when all its contenders were measured."""

from collections.abc import Callable

from dask.utils import format_bytes, parse_bytes

from benchmarks import comparisons, errors, workloads
from benchmarks.comparisons import Speedup
from benchmarks.contenders import Contender
from benchmarks.runner import Results
from benchmarks.trial import Measurement


def render(results: Results) -> str:
    """Every table that has rows, each under its heading."""
    details = {
        "Time, memory and error of each contender": [
            _contender(contender, found) for contender, found in results.items() if not found.scheduler
        ],
        "The scheduler's load": [
            _scheduler(contender, found) for contender, found in results.items() if found.scheduler
        ],
    }
    return _sections({"The other's time over ours": _headlines(results)} | _comparisons(results) | details)


def render_headlines(results: Results) -> str:
    """The table that leads the manual's page."""
    return _table(_headlines(results))


def render_readme(results: Results) -> str:
    """A few of its rows, in brief."""
    lines = []
    for name, work in comparisons.IN_README.items():
        (line,) = _ratios({name: comparisons.ROWS[name]}, results, _cost)
        other = f"{line['Against']}: {line['Its time']}"
        lines.append({"Work": work, "Time": line["Our time"], "Peak memory": line["Peak"], "For comparison": other})
    return _table(lines)


def render_comparisons(results: Results) -> str:
    """The other tables of that page."""
    return _sections(_comparisons(results))


def _sections(sections: dict[str, list[dict[str, str]]]) -> str:
    return "\n\n".join(f"## {title}\n\n{_table(rows)}" for title, rows in sections.items() if rows)


def _comparisons(results: Results) -> dict[str, list[dict[str, str]]]:
    return {
        "Planted inputs: the other's time over ours": _ratios(comparisons.PLANTED, results, _cost, _errors),
        "Ten times the rows or the features: time over that of the smaller": _ratios(comparisons.SCALE, results, _cost),
        "Tables: our time over that of only reading them": _ratios(comparisons.TABLES, results, _cost),
        "Slow stores and nightly updates: our time over the other's": _ratios(
            comparisons.UNATTENDED, results, _cost, _errors
        ),
        "Two workers: one worker's time over theirs": _ratios(comparisons.WORKERS, results),
        "Other costs: our time over a baseline's": _ratios(comparisons.OVERHEADS, results),
    }


def _headlines(results: Results) -> list[dict[str, str]]:
    return [
        {"Work": row.title} | {name: text for name, text in line.items() if name not in ("Ours", "Passes")}
        for row in comparisons.REAL.values()
        for line in _ratios({"": row}, results, _cost, _errors)
    ]


def _ratios(rows: dict[str, Speedup], results: Results, *extras: Callable) -> list[dict[str, str]]:
    """A line for each row that was measured. Each of `extras` gives more columns."""
    lines = []
    for row in rows.values():
        if row.ours in results and row.other in results:
            lines.append(_ratio(row, results[row.ours].seconds, results[row.other].seconds))
            for extra in extras:
                lines[-1] |= extra(row, results)
    return lines


def _cost(row: Speedup, results: Results) -> dict[str, str]:
    found = _contender(row.ours, results[row.ours])
    within = "missed" not in found["Planned"] + found["Limit"]
    return {"Passes": found["Passes"], "Peak": _verdict(found["Peak"], within)}


def _errors(row: Speedup, results: Results) -> dict[str, str]:
    ours, other = (results[contender].error for contender in (row.ours, row.other))
    return {
        "Our error": _error(row.ours, *ours) if ours else "",
        "Its error": _error(row.other, *other) if other else "",
    }


def _ratio(row: Speedup, ours: float, other: float) -> dict[str, str]:
    ratio = row.ratio(ours, other)
    elsewhere = "" if row.other.workload == row.ours.workload else f" on {row.other.workload}"
    return {
        "Input": row.ours.workload,
        "Ours": row.ours.label,
        "Against": row.other.label + elsewhere,
        "Our time": _seconds(ours),
        "Its time": _seconds(other),
        "Ratio": f"{ratio:.2f}",
        "Target": _verdict(f"{row.bound} {row.target}", row.meets(ratio)) if row.target else "",
    }


def _contender(contender: Contender, found: Measurement) -> dict[str, str]:
    peak, planned = found.peak_bytes, found.planned_bytes
    limit = contender.budget or comparisons.MEMORY_LIMITS.get(contender)
    return {
        "Contender": contender.label,
        "Workload": contender.workload,
        "Time": _seconds(found.seconds),
        "Passes": str(found.passes or ""),
        "Peak": _megabytes(peak) if peak else "",
        "Planned": _verdict(_megabytes(planned), (peak or 0) <= planned) if planned else "",
        "Limit": _verdict(limit, (peak or 0) <= parse_bytes(limit)) if limit else "",
        "Error": f"{found.error[0]} {_error(contender, *found.error)}" if found.error else "",
    }


def _error(contender: Contender, measure: str, value: float) -> str:
    digits = errors.DIGITS.get(measure, 2)
    return _verdict(f"{value:.{digits}g}", not contender.is_ours or comparisons.accurate(measure, value))


def _scheduler(contender: Contender, found: Measurement) -> dict[str, str]:
    load, drawn = found.scheduler, workloads.origin(contender.workload)
    n_chunks, chunk_bytes = workloads.WORKLOADS[contender.workload].n_chunks, drawn.chunk_bytes
    return {
        "Chunks": f"{n_chunks:,} of {format_bytes(chunk_bytes)}",
        "Store": format_bytes(n_chunks * chunk_bytes),
        "Tasks submitted": f"{load['tasks']:,}",
        "Pickled graph": format_bytes(load["graph_bytes"]),
        "Taking it in": _seconds(load["intake_seconds"]),
        "Tasks finished": f"{load['finished']:,}",
        "Each finished task": _seconds(load["running_seconds"] / load["finished"]),
        "Stopped after": _seconds(found.seconds),
    }


def _verdict(text: str, met: bool) -> str:
    return text if met else f"{text} **missed**"


def _seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.1 else f"{1000 * seconds:.1f} ms"


def _megabytes(n_bytes: int) -> str:
    return f"{n_bytes / 1e6:,.0f} MB"


def _table(rows: list[dict[str, str]]) -> str:
    # Padded, so that it also reads well in a terminal.
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}
    heading = [{name: name for name in widths}, {name: "-" * width for name, width in widths.items()}]
    lines = (" | ".join(row[name].ljust(width) for name, width in widths.items()) for row in heading + rows)
    return "\n".join(f"| {line} |" for line in lines)
