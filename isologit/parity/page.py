"""A report as one self-contained HTML page."""

import math
from html import escape

from isologit.parity.render import figures, headline, remarks
from isologit.parity.report import Report

_STYLE = """
:root { color-scheme: light dark; --good: #1a7f37; --bad: #d1242f; --line: #0969da; --faint: #8886 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1, p { overflow-wrap: anywhere }
h1 { font-size: 1.25rem } h2 { font-size: 1.05rem; margin-top: 2rem }
.ok { color: var(--good) } .FAIL { color: var(--bad); font-weight: 600 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
td { padding: .3rem .8rem .3rem 0; border-top: 1px solid var(--faint); vertical-align: top; white-space: pre }
td:last-child { white-space: pre-wrap; width: 100% }
svg { width: 100% } text { font-size: 12px; fill: currentColor }
"""
_WIDTH, _HEIGHT, _LEFT, _BOTTOM = 960, 300, 52, 28


def as_html(report: Report) -> str:
    rows = "".join(
        f'<tr><td class="{verdict}">{verdict}<td>{escape(check.name)}<td>{escape(figures(check))}'
        for check in report.checks
        for verdict in ["ok" if check.passed else "FAIL"]
    )
    title = escape(headline(report))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f'<title>{title}</title><style>{_STYLE}</style><h1 class="{"ok" if report.passed else "FAIL"}">{title}</h1>'
        f"{''.join(f'<p>{escape(line)}</p>' for line in remarks(report))}"
        f"<h2>Checks</h2><table>{rows}</table>{_plot(report) if report.layers else ''}</html>\n"
    )


def _plot(report: Report) -> str:
    layers = report.layers
    sizes = [value for layer in layers for value in (layer.error, layer.noise) if 0 < value < math.inf] or [1.0]
    low, high = math.floor(math.log10(min(sizes))), math.floor(math.log10(max(sizes))) + 1

    def x(index: int) -> float:
        return round(_LEFT + (index + 0.5) * (_WIDTH - _LEFT) / len(layers), 1)

    def y(value: float) -> float:
        exponent = math.log10(max(value, 10.0**low)) if math.isfinite(value) else high
        return round(10 + (high - exponent) / (high - low) * (_HEIGHT - _BOTTOM - 10), 1)

    marks = []
    for exponent in range(low, high + 1, 1 + (high - low) // 12):
        level = y(10.0**exponent)
        marks.append(f'<path d="M{_LEFT} {level}H{_WIDTH}" stroke="var(--faint)" stroke-width=".5"/>')
        marks.append(f'<text x="{_LEFT - 8}" y="{level + 4}" text-anchor="end">1e{exponent}</text>')
    floor = " ".join(f"{x(index)},{y(layer.noise)}" for index, layer in enumerate(layers))
    marks.append(f'<polygon points="{x(0)},{y(0)} {floor} {x(len(layers) - 1)},{y(0)}" fill="var(--faint)"/>')
    starts: dict[str, int] = {}
    for index, layer in enumerate(layers):
        first, name = layer.module == report.first_divergence, escape(layer.module)
        if "." in layer.module:
            starts.setdefault(layer.module.split(".")[1], index)
        style = 'r="5" fill="var(--bad)"' if first else 'r="3" fill="var(--line)"'
        tip = f"<title>{name}: error {layer.error:.1e}, noise {layer.noise:.1e}</title>"
        marks.append(f'<circle cx="{x(index)}" cy="{y(layer.error)}" {style}>{tip}</circle>')
        if first:
            side, anchor = (-10, "end") if x(index) > _WIDTH / 2 else (10, "start")
            marks.append(f'<text x="{x(index) + side}" y="{y(layer.error) + 4}" text-anchor="{anchor}">{name}</text>')
    for number, index in list(starts.items())[:: 1 + len(starts) // 14]:
        marks.append(f'<text x="{x(index)}" y="{_HEIGHT - 8}">layer {escape(number)}</text>')
    return (
        "<h2>Error by layer</h2><p>Each dot is one module's largest error when it is given the reference's own input. "
        "The grey area is that module's fp32 rounding noise. Dots on the lowest line are exact.</p>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error by layer">{"".join(marks)}</svg>'
    )
