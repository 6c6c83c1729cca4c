"""Results as text: a line for each case, a summary, and the tables in docs/benchmarks.md."""

import re
from pathlib import Path
from statistics import geometric_mean

from benchmarks.harness import ratio

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def times(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def line(result: dict) -> str:
    rivals = ", ".join(f"{name} {duration(seconds)}" for name, seconds in result["rivals"].items())
    name = " | ".join(result[key] for key in ("table", "row", "column"))
    return f"{times(ratio(result)):>7}×  {name}: {duration(result['undertow'])}; {rivals}"


def by_table(results: list[dict]) -> dict[str, list[dict]]:
    tables: dict[str, list[dict]] = {}
    for result in results:
        tables.setdefault(result["table"], []).append(result)
    return tables


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def summary(results: list[dict]) -> str:
    rows = []
    for table, cells in by_table(results).items():
        ratios = [ratio(cell) for cell in cells]
        rivals = ", ".join(dict.fromkeys(name for cell in cells for name in cell["rivals"]))
        rows.append([table, rivals, str(len(cells)), times(geometric_mean(ratios)), times(min(ratios))])
    return markdown(["Work", "Against the fastest of", "Cells", "Geometric mean", "Worst cell"], rows)


def details(results: list[dict]) -> str:
    sections = []
    for table, cells in by_table(results).items():
        text = {(c["row"], c["column"]): f"{times(ratio(c))}× ({duration(c['undertow'])})" for c in cells}
        rows, columns = (list(dict.fromkeys(key[axis] for key in text)) for axis in (0, 1))
        body = [[row, *(text.get((row, column), "") for column in columns)] for row in rows]
        sections.append(f"### {table}\n\n{markdown(['', *columns], body)}")
    return "\n\n".join(sections)


def write(results: list[dict]) -> None:
    page = PAGE.read_text(encoding="utf-8")
    for name, text in (("summary", summary(results)), ("details", details(results))):
        marks = f"<!-- {name} -->", f"<!-- /{name} -->"
        page = re.sub(".*".join(marks), f"\n{text}\n".join(marks), page, flags=re.DOTALL)
    PAGE.write_text(page, encoding="utf-8")
