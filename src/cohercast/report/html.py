"""A page that needs no other file and runs no script. All text is escaped here."""

import base64
import io
import warnings
from collections.abc import Iterable
from html import escape

import matplotlib as mpl
from matplotlib.figure import Figure

from cohercast._tables import Table, cell
from cohercast.report.plots import STYLE

Part = str | Table | Figure

_HEAD = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #ddd } img { max-width: 100% }
div { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: right; white-space: nowrap;
         border-bottom: 1px solid #eee } tr > :first-child { text-align: left }
</style>"""


def page(title: str, findings: Iterable[str], sections: Iterable[tuple[str, Iterable[Part]]]) -> str:
    lines = [
        _HEAD,
        f"<title>{escape(title)}</title></head><body>",
        f"<h1>{escape(title)}</h1>",
        "<h2>Findings</h2><ul>",
    ]
    lines += [*(f"<li>{escape(finding)}</li>" for finding in findings), "</ul>"]
    for heading, parts in sections:
        lines += [f"<h2>{escape(heading)}</h2>", *map(_part, parts)]
    return "\n".join([*lines, "</body></html>\n"])


def _part(part: Part) -> str:
    if isinstance(part, str):
        return f"<p>{escape(part)}</p>"
    if isinstance(part, Table):
        head = "".join(f"<th>{escape(name.replace('_', ' '))}</th>" for name in part.columns)
        rows = ("".join(f"<td>{escape(cell(value))}</td>" for value in row.values()) for row in part.rows())
        return f"<div><table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in rows)}</table></div>"
    image = io.BytesIO()
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # names in other scripts are still whole in the tables
        part.savefig(image, format="png", dpi=110)
    description = escape(part.axes[0].get_title(loc="left"))
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}">'
