"""Write the results into the tables of docs/benchmarks.md, and render its chart from those tables."""

import math
import re
from html import escape
from pathlib import Path
from typing import NamedTuple

DOCS_PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
LABELS = {
    "gatepost": "Gatepost",
    "sdk": "SDK",
    "fastmcp": "FastMCP",
    "typescript": "TypeScript SDK",
    "bare": "Bare ASGI",
}
CHARTED_SUITES = ("reference", "wide", "interfaces")


class Row(NamedTuple):
    title: str
    measurements: dict
    ratio: float | None
    floor: float | None

    @property
    def is_below_floor(self):
        return None not in (self.ratio, self.floor) and self.ratio < self.floor

    @property
    def ratio_and_floor_cells(self):
        return [
            "" if self.ratio is None else f"{self.ratio:.2f}",
            f"{self.floor or ''}{', missed' * self.is_below_floor}",
        ]

    def __str__(self):
        ratio, floor = self.ratio_and_floor_cells
        return f"{self.title:<40}{self.format_measurements():<72} ratio {ratio or '-'}  floor {floor or '-'}"

    def format_measurements(self):
        return ", ".join(
            f"{LABELS.get(name, name)} {format_number(measurement)}" for name, measurement in self.measurements.items()
        )


def format_number(measurement):
    return f"{measurement:,.{0 if measurement >= 100 else 1 if measurement >= 10 else 2}f}"


def format_tables(rows):
    """A column for each framework; rows that compare other things go into a second table."""
    framework_rows = [row for row in rows if row.measurements.keys() <= LABELS.keys()]
    names = [name for name in LABELS if any(name in row.measurements for row in framework_rows)]
    cells = [
        [
            row.title,
            *(format_number(row.measurements[name]) if name in row.measurements else "" for name in names),
            *row.ratio_and_floor_cells,
        ]
        for row in framework_rows
    ]
    other_cells = [
        [row.title, row.format_measurements(), *row.ratio_and_floor_cells] for row in rows if row not in framework_rows
    ]
    tables = [(["", *map(LABELS.get, names)], cells), (["", "Figures"], other_cells)]
    return "\n".join(
        "".join(
            f"| {' | '.join(line)} |\n"
            for line in [[*header, "Ratio", "Floor"], ["---"] + ["--:"] * (len(header) + 1), *body]
        )
        for header, body in tables
        if body
    )


def compile_section_pattern(suite):
    return re.compile(f"(?<=<!-- {suite} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def publish(suites):
    text = DOCS_PAGE.read_text()
    for suite, rows in suites.items():
        text = compile_section_pattern(suite).sub(f"\n{format_tables(rows)}\n", text, count=1)
    DOCS_PAGE.write_text(text)
    first_tables = "\n".join(
        compile_section_pattern(suite).search(text)[0].strip().split("\n\n")[0] for suite in CHARTED_SUITES
    )
    bars = re.findall(r"^\| ([^|]+), (?:µs|ms) \|.* \| ([\d.]+) \|[^|]*\|$", first_tables, re.MULTILINE)
    DOCS_PAGE.with_suffix(".svg").write_text(
        render_chart([(title, float(ratio)) for title, ratio in bars if "p50" not in title and "p99" not in title])
    )


def render_chart(bars):
    def get_x_position(ratio):
        return round(290 + 62 * math.log2(ratio))

    height = 60 + 20 * len(bars)
    parts = [f'<rect width="760" height="{height}" fill="#fff"/>']
    parts.append('<text x="12" y="20" font-weight="bold">How many times faster than the peer (log scale)</text>')
    for tick in (1, 2, 4, 8, 16, 32, 64):
        parts.append(f'<path d="M{get_x_position(tick)} 32V{height - 22}" stroke="{"#555" if tick == 1 else "#ddd"}"/>')
        parts.append(
            f'<text x="{get_x_position(tick)}" y="{height - 8}" text-anchor="middle" fill="#555">{tick}</text>'
        )
    for index, (title, ratio) in enumerate(bars):
        top, (left, right) = 36 + 20 * index, sorted((get_x_position(1), get_x_position(min(ratio, 100))))
        parts.append(f'<text x="220" y="{top + 11}" text-anchor="end">{escape(title)}</text>')
        color = "#2b6cb0" if ratio >= 1 else "#c05621"
        parts.append(f'<rect x="{left}" y="{top}" width="{right - left}" height="14" fill="{color}"/>')
        parts.append(f'<text x="{right + 5}" y="{top + 11}">{ratio:.1f}</text>')
    size = f'width="760" height="{height}" font-family="sans-serif" font-size="12"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>\n' + "\n".join(parts) + "\n</svg>\n"
