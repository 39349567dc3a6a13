"""A record's results as rows: for a terminal, Markdown, HTML and CSV."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from qbench._terminal import printable, without_controls
from qbench.bench.record import Entry, Record

_TIME_UNITS = ((1.0, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns"))
_SIZE_UNITS = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1.0, "B"))
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\n")
# A heading, a counter and its format. The counter's standard error has the suffix `_error`.
_SCORES = (
    ("perplexity", "perplexity", ".4f"),
    ("mean KL", "kl", ".6f"),
    ("99% KL", "kl_p99", ".4f"),
    ("same top", "same_top_token", ".2%"),
)


def duration(seconds: float) -> str:
    return _in_units(seconds, _TIME_UNITS)


def _in_units(value: float, units: Sequence[tuple[float, str]]) -> str:
    size, unit = next((each for each in units if value >= 0.9995 * each[0]), units[-1])
    return f"{digits(value / size)} {unit}"


def digits(value: float) -> str:
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def status(entry: Entry) -> str:
    return "ok" if entry.timing else "failed" if entry.failed else "skipped"


def is_qmatmul(entry: Entry) -> bool:
    """Whether its `kernel`, `kind` and `layout` are that suite's, and not a user's own parameters."""
    return "kernel" in entry.parameters and "implementation" not in entry.parameters


def is_throughput(entry: Entry) -> bool:
    given = entry.parameters
    return given.get("benchmark") == "throughput" and any(
        {"model", "test", "kind", *sizes} <= given.keys()
        for sizes in (("tokens", "depth"), ("requests",), ("texts",))
    )


def is_perplexity(entry: Entry) -> bool:
    """Whether it is that command's, and not a user's own benchmark of that name."""
    is_ours = entry.parameters.get("benchmark") == "perplexity" and "implementation" not in entry.parameters
    # A ruined model's perplexity is too large to be stored.
    return is_ours and ("perplexity" in entry.counters or "scored_tokens" in entry.counters)


def is_choice(entry: Entry) -> bool:
    """Whether it is a file that `qbench choose` has judged."""
    return entry.parameters.get("benchmark") == "choose" and "beaten_by" in entry.parameters


def is_operator(entry: Entry) -> bool:
    """Whether it is a row of `qbench profile`, and so a part of another entry's time."""
    given = entry.parameters
    has_test = {"operator", "model", "test", "tokens"} <= given.keys()
    return given.get("benchmark") == "profile" and has_test and "implementation" not in given


def are_scores(entries: Sequence[Entry]) -> bool:
    """Whether they are models to choose among, whose table has no times."""
    return bool(entries) and (all(map(is_perplexity, entries)) or all(map(is_choice, entries)))


def subject(entries: Sequence[Entry]) -> str:
    """The heading of the names."""
    return "model" if are_scores(entries) else "benchmark"


def model_test(parameters: Mapping[str, Any]) -> str:
    """The label of a throughput entry, as in `model.gguf: generating 32`."""
    if "requests" in parameters:
        test = f"{parameters['requests']} request{'s' * (parameters['requests'] != 1)}"
    elif "texts" in parameters:
        verb = "scoring" if parameters["test"] == "score" else "embedding"
        test = f"{verb} {parameters['texts']} text{'s' * (parameters['texts'] != 1)}"
    else:
        test = f"{'a prompt of' if parameters['test'] == 'prompt' else 'generating'} {parameters['tokens']}"
    return printable(f"{parameters['model']}: {test}")


def model_figures(entry: Entry) -> dict[str, str]:
    """By heading, those that only some tests of `qbench throughput` have. The others are empty."""
    found = {**entry.counters} if is_throughput(entry) else {}
    if found and "texts" in entry.work and entry.timing and entry.timing.median:
        found["texts"] = entry.work["texts"] / entry.timing.median
    columns: dict[str, tuple[str, Callable[[float], str]]] = {
        "first token": ("first_token_median", duration),
        "99%": ("first_token_p99", duration),
        "texts/s": ("texts", digits),
        "query": ("query_seconds", duration),
        "cosine": ("cosine", "{:.5f}".format),
        "max diff": ("score_difference", "{:.3f}".format),
    }
    return {heading: show(found[key]) if key in found else "" for heading, (key, show) in columns.items()}


def cost(entry: Entry) -> float:
    """A timed entry's seconds, for each token if it has those: a case's engines may get unlike amounts."""
    assert entry.timing
    return entry.timing.median / (entry.work.get("tokens") or 1)


def rivals(case: Iterable[Entry]) -> dict[str, float]:
    """By name, the costs of a case's implementations. Empty unless there are several."""
    costs = {entry.name: cost(entry) for entry in case if entry.timing and not is_operator(entry)}
    return costs if len(costs) > 1 else {}


def case_of(entry: Entry) -> tuple[str, str]:
    """The case that an entry belongs to, and the name of its implementation if the case has several."""
    parameters = entry.parameters
    if is_operator(entry):
        return entry.name.removesuffix(f"/{parameters['operator']}"), str(parameters["operator"])
    label = parameters.get("kernel" if is_qmatmul(entry) else "implementation")
    return (str(parameters["case"]), str(label)) if label and "case" in parameters else (entry.name, "")


def by_case(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    cases: dict[str, list[Entry]] = {}
    for entry in entries:
        cases.setdefault(case_of(entry)[0], []).append(entry)
    return cases


def summary(entries: Sequence[Entry]) -> tuple[list[str], dict[str, list[str]]]:
    """The headings of the figures that these entries have, and each timed entry's figures by its name."""
    if are_scores(entries):
        return (_choices if is_choice(entries[0]) else _scores)(entries)
    rows = {}
    for group in by_case(entries).values():
        timed = [(entry, entry.timing) for entry in group if entry.timing]
        costs, step = rivals(group), sum(timing.median for entry, timing in timed if is_operator(entry))
        best = min(costs.values(), default=0)
        for entry, timing in timed:
            seconds, peak = timing.median, entry.counters.get("peak_bytes")
            error = None if is_qmatmul(entry) else entry.counters.get("weight_nmse")
            rates = {name: digits(amount / seconds / 1e9) for name, amount in entry.work.items() if seconds}
            rows[entry.name] = {
                "median": duration(seconds),
                "+-": f"{timing.spread:.0%}" if len(timing.samples) > 1 else "-",
                "samples": str(len(timing.samples)),
                "vs best": f"{cost(entry) / best:.2f}x" if best and entry.name in costs else "",
                "share": f"{seconds / step:.1%}" if step and is_operator(entry) else "",
                "tokens/s": digits(tokens / seconds)
                if (tokens := entry.work.get("tokens")) and seconds
                else "",
                **model_figures(entry),
                "GB/s": rates.get("bytes", ""),
                "GOPS": rates.get("operations", ""),
                "limit": roofline_share(entry),
                "weight NMSE": "" if error is None else f"{error:.2e}",
                "peak": "" if peak is None else _in_units(peak, _SIZE_UNITS),
            }
    first = next(iter(rows.values()), {"median": "", "+-": ""})
    headings = [key for key in first if not rows or any(row[key] for row in rows.values())]
    return headings, {name: [row[key] for key in headings] for name, row in rows.items()}


def _scores(entries: Sequence[Entry]) -> tuple[list[str], dict[str, list[str]]]:
    shown = [column for column in _SCORES if any(column[1] in entry.counters for entry in entries)]
    rows = {}
    for entry in entries:
        size = entry.counters.get("file_bytes")
        rows[entry.name] = ["" if size is None else _in_units(size, _SIZE_UNITS)] + [
            format(entry.counters[key], spec) if key in entry.counters else ""
            for _, name, spec in shown
            for key in (name, f"{name}_error")
        ]
    return ["size", *(each for heading, *_ in shown for each in (heading, "+/-"))], rows


def _choices(entries: Sequence[Entry]) -> tuple[list[str], dict[str, list[str]]]:
    rows = {}
    for entry in entries:
        if timing := entry.timing:
            counters, winner = entry.counters, printable(entry.parameters["beaten_by"])
            rows[entry.name] = [
                f"{counters.get('file_bytes', 0) / 1e6:,.1f} MB",
                digits(entry.work.get("tokens", 0) / timing.median) if timing.median else "",
                f"{timing.spread:.0%}",
                *(f"{counters[key]:.6f}" if key in counters else "" for key in ("kl", "kl_error")),
                "" if winner else "*",
                winner,
            ]
    return ["size", "tokens/s", "+-", "mean KL", "+/-", "unbeaten", "beaten by"], rows


def choice_test(entry: Entry) -> str:
    test, tokens, depth = map(entry.parameters.get, ("test", "tokens", "depth"))
    after = f" after {depth}" if depth else ""
    return printable(f"{'a prompt of' if test == 'prompt' else 'generating'} {tokens}{after}")


def choice_legend(entry: Entry) -> str:
    text, base = (printable(entry.parameters.get(key)) for key in ("text", "base"))
    return (
        f"tokens/s: median, {choice_test(entry)}. "
        "+-: half the interquartile range.\n"
        f"mean KL: divergence from {base} on {text}, in nats a token. +/-: its standard error.\n"
        "*: no other file is as good in size, speed and KL, and better in one, beyond the noise."
    )


def roofline_share(entry: Entry) -> str:
    """With ! above the limit, which is a measuring fault, and with ~ if the limit is doubtful."""
    if (share := entry.counters.get("roofline_share")) is None:
        return ""
    return f"{'!' if share > 1 else '~' * bool(roofline_doubt(entry))}{share:.0%}"


def roofline_doubt(entry: Entry) -> str:
    doubt = entry.parameters.get("roofline_doubt")
    return printable(doubt) if isinstance(doubt, str) else ""


def notes(entry: Entry) -> str:
    return "; ".join(entry.warnings) if entry.timing else f"{status(entry)}: {entry.message}"


def flat_table(entries: Sequence[Entry]) -> tuple[list[str], list[list[str]]]:
    headings, figures = summary(entries)
    rows = [[e.name, *figures.get(e.name, [""] * len(headings)), notes(e)] for e in entries]
    return [subject(entries), *headings, "notes"], rows


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first and the last column hold text, and those between them figures."""

    def cell(text: str) -> str:
        # An underscore inside a word is never emphasis, and names are full of those.
        return re.sub(r"[\\`*|<>\[\]~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))

    rule = ["---", *["---:"] * (len(header) - 2), "---"]
    lines = [map(cell, header), rule, *(map(cell, row) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def markdown(record: Record) -> str:
    return markdown_table(*flat_table(record.entries))


def csv_text(record: Record) -> str:
    """A row for each entry, with plain numbers in seconds and bytes."""
    rows = [_csv_row(entry) for entry in record.entries]
    columns = list(dict.fromkeys(key for row in [_csv_row(Entry("", 0)), *rows] for key in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_spreadsheet_text, columns))
    writer.writerows([_spreadsheet_text(row.get(column, "")) for column in columns] for row in rows)
    return text.getvalue()


def _csv_row(entry: Entry) -> dict[str, object]:
    timing = entry.timing
    row: dict[str, object] = {
        "name": entry.name,
        "status": status(entry),
        "median_seconds": timing.median if timing else "",
        "min_seconds": min(timing.samples) if timing else "",
        "max_seconds": max(timing.samples) if timing else "",
        "spread": timing.spread if timing else "",
        "samples": len(timing.samples) if timing else "",
        "calls_per_sample": timing.calls if timing else "",
        "threads": entry.threads if timing else "",
        "notes": notes(entry),
    }
    if timing and timing.median:
        row |= {f"{name}_per_second": amount / timing.median for name, amount in entry.work.items()}
    return row | {name: value for name, value in entry.counters.items() if name not in row}


def _spreadsheet_text(cell: object) -> object:
    """A spreadsheet would run a name that starts like a formula, and a terminal its control characters."""
    if not isinstance(cell, str):
        return cell
    text = without_controls(cell)
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) else text
