"""Charts as SVG, since the GPU benchmark must run with nothing installed but torch."""

import html
import math
from collections.abc import Mapping

_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#999999", "#d55e00"]
_LEFT, _WIDTH, _ROW = 330, 440, 17


def bars(title: str, groups: Mapping[str, Mapping[str, float]]) -> str:
    """A group of bars for each key, scaled to the longest in its group."""
    names = list(dict.fromkeys(name for group in groups.values() for name in group))
    shapes, y = [f'<text x="10" y="22" font-weight="bold">{html.escape(title)}</text>'], 40
    for label, group in groups.items():
        shapes.append(f'<text x="10" y="{y + 12}" font-weight="bold">{html.escape(label)}</text>')
        for name, value in group.items():
            width, colour = _WIDTH * value / max(group.values()), _COLOURS[names.index(name) % len(_COLOURS)]
            shapes += [
                f'<text x="{_LEFT - 6}" y="{y + 12}" text-anchor="end">{html.escape(name)}</text>',
                f'<rect x="{_LEFT}" y="{y}" width="{width:.1f}" height="{_ROW - 3}" fill="{colour}"/>',
                f'<text x="{_LEFT + width + 6:.1f}" y="{y + 12}">{value:,.0f}</text>',
            ]
            y += _ROW
        y += _ROW
    return _picture(_LEFT + _WIDTH + 80, y, shapes)


def lines(title: str, x_label: str, series: Mapping[str, Mapping[float, float]]) -> str:
    """A line of ratios for each name, over a logarithmic x axis."""
    xs = sorted({x for points in series.values() for x in points})
    top = math.ceil(max(y for points in series.values() for y in points.values()))

    def at(x: float, y: float) -> tuple[int, int]:
        return round(50 + 520 * math.log(x / xs[0]) / math.log(xs[-1] / xs[0])), round(320 - 280 * y / top)

    shapes = [f'<text x="10" y="22" font-weight="bold">{html.escape(title)}</text>']
    shapes.append(f'<text x="310" y="358" text-anchor="middle">{html.escape(x_label)}</text>')
    shapes += [f'<text x="{at(x, 0)[0]}" y="338" text-anchor="middle">{x}</text>' for x in xs]
    for ratio in range(top + 1):
        y = at(xs[0], ratio)[1]
        shapes.append(
            f'<path d="M50 {y}H570" stroke="#ddd"/><text x="42" y="{y + 4}" text-anchor="end">{ratio}x</text>'
        )
    for number, (name, points) in enumerate(series.items()):
        colour, path = _COLOURS[number % len(_COLOURS)], " ".join("{},{}".format(*at(*p)) for p in points.items())
        shapes.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2.5"/>')
        shapes.append(f'<text x="585" y="{52 + 18 * number}" fill="{colour}">{html.escape(name)}</text>')
    return _picture(680, 370, shapes)


def _picture(width: int, height: int, shapes: list[str]) -> str:
    size = f'width="{width}" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>", ""])
