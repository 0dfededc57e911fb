"""Draw KL against size from the points that `benchmarks.exports --text` saves: plot.py POINTS.json OUT.svg"""

import json
import math
import sys
from html import escape
from pathlib import Path


def x(megabytes: float) -> float:
    return round(70 + (megabytes - 50) / 250 * 620, 1)


def y(kl: float) -> float:
    return round(20 - math.log10(kl) / 3 * 300, 1)


def main() -> None:
    points = json.loads(Path(sys.argv[1]).read_text())
    marks = ['<rect width="720" height="370" fill="white"/>']
    for kl in (1, 0.1, 0.01, 0.001):
        marks.append(
            f'<path d="M70 {y(kl)}H690" stroke="#ddd"/><text x="62" y="{y(kl) + 4}" text-anchor="end">{kl}</text>'
        )
    marks += [f'<text x="{x(size)}" y="338" text-anchor="middle">{size}</text>' for size in range(50, 301, 50)]
    marks.append('<text x="380" y="360" text-anchor="middle">Size, MB</text>')
    marks.append('<text transform="translate(16 170) rotate(-90)" text-anchor="middle">KL from the original</text>')
    for name, (size, kl) in points.items():
        colour = "#0969da" if name.startswith("isologit") else "#bc4c00"
        rise = -9 if "fast" in name else 4
        marks.append(f'<circle cx="{x(size)}" cy="{y(kl)}" r="5" fill="{colour}"/>')
        marks.append(f'<text x="{x(size) + 9}" y="{y(kl) + rise}" fill="{colour}">{escape(name)}</text>')
    header = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 370" font-family="sans-serif" font-size="13">'
    Path(sys.argv[2]).write_text("\n".join([header, *marks, "</svg>\n"]))


if __name__ == "__main__":
    main()
