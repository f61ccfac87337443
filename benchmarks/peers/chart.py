"""The README's chart. Its background is clear, and its colours read on both light and dark pages."""

from xml.sax.saxutils import escape

from benchmarks.peers.report import rate
from benchmarks.peers.works import OURS, OURS_PIXELS, WORKS

_PANELS = ("cold_files", "cold_tokens", "cold_shards", "warm_tokens", "warm_bytes", "crops", "disk", "photographs")
_TEXT, _OURS, _PEERS = "#737d88", "#2a7de1", "#98a2ad"
_PANEL_WIDTH, _LABEL_WIDTH, _BAR_WIDTH, _LINE, _HEADING, _GAP = 440, 162, 190, 20, 24, 16


def _text(x, y, words, colour=_TEXT, attributes=""):
    return f'<text x="{x:.0f}" y="{y}" fill="{colour}"{attributes}>{escape(words)}</text>'


def _panel(left, top, title, results):
    rates = sorted(((rate(result), name) for name, result in results.items()), reverse=True)
    yield _text(left, top + 14, title[0].upper() + title[1:], attributes=' font-size="14" font-weight="700"')
    for number, (figure, name) in enumerate(rates):
        ours, y = name in (OURS, OURS_PIXELS), top + _HEADING + number * _LINE
        colour, weight = (_OURS, ' font-weight="700"') if ours else (_TEXT, "")
        x, width = left + _LABEL_WIDTH, max(_BAR_WIDTH * figure / rates[0][0], 1)
        yield _text(x - 8, y + 12, name, colour, f' text-anchor="end"{weight}')
        yield f'<rect x="{x}" y="{y + 1}" width="{width:.1f}" height="14" rx="2" fill="{_OURS if ours else _PEERS}"/>'
        yield _text(x + width + 6, y + 12, f"{float(f'{figure:.3g}'):,.0f}", colour, weight)


def svg(results):
    """A panel of bars for each of the main works that has been measured."""
    works, parts, top = results["works"], [], 4
    shown = [name for name in _PANELS if name in works]
    for pair in (shown[at : at + 2] for at in range(0, len(shown), 2)):
        for column, name in enumerate(pair):
            parts += _panel(8 + column * _PANEL_WIDTH, top, WORKS[name].title, works[name])
        top += _HEADING + _LINE * max(len(works[name]) for name in pair) + _GAP
    note = (
        f"Samples a second: medians on {results['machine']['cores']} cores. "
        "The store answers in 30 ms, at 90 MB/s a connection."
    )
    width, height = 2 * _PANEL_WIDTH, top + 16
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
            'role="img" font-family="system-ui, Helvetica, Arial, sans-serif" font-size="12">',
            "<title>Samples a second from tiercache and other loaders</title>",
            *parts,
            _text(8, top + 8, note),
            "</svg>\n",
        ]
    )
