"""A bar chart as SVG, since the GPU benchmark must run with nothing installed but torch."""

import html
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
    size = f'width="{_LEFT + _WIDTH + 80}" height="{y}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>", ""])
