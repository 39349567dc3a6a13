"""One HTML page that needs nothing else: no scripts, and its plots inside it."""

from __future__ import annotations

import base64
import html
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from qbench.bench import compare, export, labels
from qbench.bench.record import Entry, Record

if TYPE_CHECKING:
    from qbench.bench.plots import Plot

_HEAD = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>qbench report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2.5rem; border-bottom: 2px solid #0b62c4; overflow-wrap: anywhere; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 1.5rem; }
dt, figcaption, .note { color: #5b6472; }
dd { margin: 0; overflow-wrap: anywhere; }
figure { margin: 2rem 0; }
figcaption { text-align: center; }
img { width: 100%; }
@media (max-width: 62rem) { .scrolls { overflow-x: auto; } }
table { border-collapse: collapse; width: 100%; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .6rem; text-align: right; white-space: nowrap; border-bottom: 1px solid #e6e9ee; }
tr > :first-child, tr > :last-child, .long { text-align: left; white-space: normal; }
td:first-child, tbody th, .long { min-width: 8rem; overflow-wrap: anywhere; }
thead th { position: sticky; top: 0; background: #fff; }
tbody th { background: #f1f4f8; }
.best td:not(:last-child) { font-weight: 600; color: #0b62c4; }
.failed td, .warning { color: #b3261e; }
.skipped td { color: #5b6472; }
</style>
<h1>qbench report</h1>
"""
_LONGEST_TITLE, _LONGEST_FIGURE = 100, 24
# What each column means, by its heading.
_LEGEND = {
    "median": "the time of a call, or of a whole test",
    "+-": "half the interquartile range",
    "vs best": "time over that of the case's fastest implementation",
    "share": "an operator's part of all operators' time",
    "first token": "the median wait for it",
    "99%": "the 99th percentile of that wait",
    "query": "the time for one short text",
    "cosine": "the mean, to the float model's vectors",
    "max diff": "the largest, from the float model's scores",
    "GOPS": "billions of operations a second",
    "limit": "share of the roofline, with ~ if that is doubtful and ! if the result is above it",
    "weight NMSE": "the squared error of the encoded weights, over their squares",
    "peak": "the most memory in use",
    "+/-": "the standard error",
    "mean KL": "a token's divergence from the base model, in nats",
    "99% KL": "its 99th percentile",
    "same top": "how often both put the same token first",
    "B/A": "the ratio of their times",
    "p": "the chance of such a difference from noise alone",
}


def page(runs: Sequence[tuple[Record, Sequence[Plot]]]) -> str:
    """A section for each run, after the comparison if there are two with cases in common."""
    parts = list(_comparison(runs[0][0], runs[1][0])) if len(runs) == 2 else []
    if len(runs) > 2:
        links = (_element("a", _title(record), f' href="#run{n}"') for n, (record, _) in enumerate(runs))
        parts.append(f"<ol>{''.join(f'<li>{link}</li>' for link in links)}</ol>")
    for n, (record, plots) in enumerate(runs):
        parts += [_element("h2", _title(record), f' id="run{n}"'), _facts(record)]
        parts += [*map(_figure, plots), *_results(record)]
    return _HEAD + "\n".join(parts) + "\n</html>\n"


def _element(tag: str, text: object, attributes: str = "") -> str:
    """The only way by which a record's text gets into the page."""
    return f"<{tag}{attributes}>{html.escape(export.printable(text))}</{tag}>"


def _title(record: Record) -> str:
    title = labels.shortened(str(record.context.get("title") or ""), _LONGEST_TITLE)
    return f"{title} ({record.context.get('run_id', record.source)})" if title else record.source


def _facts(record: Record) -> str:
    context = record.context

    def listed(key: str) -> str:
        value = context.get(key) or ""
        items = [f"{name} {each}" for name, each in value.items()] if isinstance(value, dict) else value
        return ", ".join(map(str, items)) if isinstance(items, list) else str(items)

    facts = {
        "Text": _scored_text(record.entries[0]) if export.are_scores(record.entries) else "",
        "Date": listed("date") + " (interrupted)" * (context.get("complete") is False),
        "CPU": ", ".join(filter(None, map(listed, ("cpu", "microarchitecture", "instruction_set")))),
        "Threads": ", ".join(map(str, sorted({entry.threads for entry in record.entries if entry.timing}))),
        "GPU": listed("gpus"),
        "System": listed("system"),
        "Commit": listed("git_commit")[:12] + ", with changes" * bool(context.get("git_dirty")),
        "Versions": listed("versions"),
    }
    items = (_element("dt", name) + _element("dd", text) for name, text in facts.items() if text)
    return f"<dl>{''.join(items)}</dl>"


def _scored_text(entry: Entry) -> str:
    text, chunks, context = map(entry.parameters.get, ("text", "chunks", "context"))
    return f"{text}, in {chunks} x {context} tokens"


def _figure(plot: Plot) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(plot.images['svg']).decode()}"
    return (
        f'<figure><img src="{source}" alt="{plot.name} plot">{_element("figcaption", plot.caption)}</figure>'
    )


def _results(record: Record) -> Iterator[str]:
    headings, figures = export.summary(record.entries)
    rows = []
    for case, group in export.by_case(record.entries).items():
        if export.case_of(group[0])[1]:
            rows.append(f"<tr>{_element('th', case, f' colspan={len(headings) + 2}')}</tr>")
        costs = export.rivals(group)
        best = sorted(costs, key=costs.__getitem__)[:1]
        if export.is_choice(group[0]):
            best = [entry.name for entry in group if entry.timing and not entry.parameters.get("beaten_by")]
        for entry in group:
            label, kind = (
                export.case_of(entry)[1] or case,
                "best" if entry.name in best else export.status(entry),
            )
            if entry.timing:
                rows.append(_row([label, *figures[entry.name], export.notes(entry)], kind))
            else:
                note = _element("td", export.notes(entry), f" colspan={len(headings) + 1}")
                rows.append(f'<tr class="{kind}">{_element("td", label)}{note}</tr>')
    is_choice = bool(record.entries) and export.is_choice(record.entries[0])
    yield _note(
        export.choice_legend(record.entries[0]).replace("\n", " ") if is_choice else _legend(headings)
    )
    yield _table([export.subject(record.entries), *headings, "notes"], rows)


def _legend(headings: Iterable[str]) -> str:
    return " ".join(f"{each}: {_LEGEND[each]}." for each in dict.fromkeys(headings) if each in _LEGEND)


def _note(text: str) -> str:
    return _element("p", text, ' class="note"')


def _comparison(before: Record, after: Record) -> Iterator[str]:
    found = compare.compare(before, after)
    if found.changes:
        header, rows = compare.table(found)
        yield _element("h2", "Comparison")
        yield _element("p", f"A is {_title(before)}, and B is {_title(after)}.")
        verdicts = [change.verdict for change in found.changes]
        counts = f"slower in {verdicts.count('slower')} and faster in {verdicts.count('faster')}"
        yield _element("p", f"Beyond the noise, B is {counts} of {len(verdicts)}.")
        yield from (_element("p", f"Failed in B: {each.name}", ' class="warning"') for each in found.broken)
        yield from (_element("p", f"Warning: {warning}.", ' class="warning"') for warning in found.warnings)
        yield _note(_legend(header))
        yield _table(
            header, (_row(row, {"slower": "failed", "faster": "best"}.get(row[-1], "")) for row in rows)
        )


def _row(cells: Iterable[str], kind: str) -> str:
    elements = (_element("td", cell, ' class="long"' * (len(cell) > _LONGEST_FIGURE)) for cell in cells)
    return f'<tr class="{kind}">{"".join(elements)}</tr>'


def _table(header: Iterable[str], rows: Iterable[str]) -> str:
    head, body = "".join(_element("th", cell) for cell in header), "\n".join(rows)
    return f'<div class="scrolls"><table><thead><tr>{head}</tr></thead>\n<tbody>{body}</tbody></table></div>'
