"""What a check found: as text, as a notebook table and as JSON."""

import html
import json
import textwrap
import traceback
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NoReturn, TypeAlias

Verdict: TypeAlias = Literal["pass", "fail", "inconclusive"]
MAX_LINES = 20


@dataclass
class Finding:
    """One thing that is wrong.

    Attributes:
        name: The input or parameter whose gradient is wrong, or the rule that is broken.
        message: What is wrong, in words.
        index: One element that is wrong.
        claimed: What the backward pass gave there: under an upstream gradient of ones, unless the
            message names another.
        true: What it should have given.
        ratio: `claimed / true`, or None where the true value is zero.
        steps: The time steps at which an error was seen.
        gates: The gates in which an error was seen, in the shortest sequence that shows one.
        shortest: The shortest sequence at which this gradient is wrong. Without a time axis, it is
            measured along the longest axis whose length the function lets vary.
        cause: A usual cause, if a test showed it: `"sign"`, `"factor"`, `"transpose"`,
            `"conjugate"`, `"clipping"` or `"truncation"`.
    """

    name: str
    message: str
    index: tuple[int, ...] | None = None
    claimed: float | None = None
    true: float | None = None
    ratio: float | None = None
    steps: list[int] = field(default_factory=list)
    gates: list[str] = field(default_factory=list)
    shortest: int | None = None
    cause: str | None = None


@dataclass(repr=False)
class Report:
    """The result of a check. It is true only if the check passed.

    Attributes:
        verdict: `"pass"`, `"fail"` or `"inconclusive"`.
        subject: What was checked.
        cause: Why a check was inconclusive, such as `"kink"`, `"float32"` or `"convergence"`.
        resolution: The smallest error in any one element that is sure to be noticed, as a
            fraction of the largest element of the same gradient.
        findings: What is wrong.
        right: The gradients or rules that were found to be right.
        unchecked: The float inputs and parameters whose gradients were not checked.
        notes: Whatever else a reader should know, such as what could not be seen.
        checked: Whose backward pass was checked.
        error: The exception that the checked code raised, with its traceback.
    """

    verdict: Verdict
    subject: str = ""
    cause: str | None = None
    resolution: float | None = None
    findings: list[Finding] = field(default_factory=list)
    right: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    checked: str = ""
    error: Exception | None = field(default=None, compare=False)
    unchecked: list[str] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"error": None}  # not every exception can be pickled

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def _title(self) -> str:
        return f"{self.verdict.upper()}{f' ({self.cause})' if self.cause else ''}: {self.subject}"

    def _rows(self) -> list[tuple[str, str]]:
        gates = "; ".join(f"{', '.join(f.gates)} of {f.name}" for f in self.findings if f.gates)
        rows = [("wrong gates", gates)]
        rows += [(finding.name, finding.message) for finding in self.findings[:4]]
        rows.append(("also wrong", listing(finding.name for finding in self.findings[4:])))
        rows += [("checked", self.checked), ("unchecked", ", ".join(self.unchecked))]
        if self and self.resolution is not None:
            text = f"an error of {self.resolution:.1e} of a gradient's largest element would show"
            rows.append(("resolution", text))
        rows += [*(("note", note) for note in self.notes), ("right", listing(self.right))]
        return [(label, text) for label, text in rows if text]

    def __repr__(self) -> str:
        lines = [self._title()]
        for label, text in self._rows():
            lines += textwrap.wrap(
                f"{label}: {text}", 100, initial_indent="  ", subsequent_indent="    "
            )
        if len(lines) > MAX_LINES:
            lines[MAX_LINES - 1 :] = ["  ... report.to_json() has the rest"]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        cell = '<td style="text-align: left">{}</td>'.format
        rows = "".join(f"<tr>{''.join(cell(html.escape(s)) for s in r)}</tr>" for r in self._rows())
        return f"<table><caption>{html.escape(self._title())}</caption>{rows}</table>"

    def to_json(self) -> str:
        """Every attribute, as one JSON object. The error is given as its traceback."""
        error = self.error and "".join(traceback.format_exception(self.error))
        return json.dumps(vars(self) | {"error": error}, default=asdict)


class CheckError(AssertionError):
    """A check did not pass.

    Args:
        report: Why not. It is kept as `.report`.
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def failure(name: str, message: str) -> Report:
    """A failed check with one finding."""
    return Report("fail", findings=[Finding(name, message)])


def fail(name: str, message: str) -> NoReturn:
    """End a check with one finding."""
    raise CheckError(failure(name, message))


def inconclusive(cause: str, note: str) -> CheckError:
    """The error that ends a check without a verdict."""
    return CheckError(Report("inconclusive", cause=cause, notes=[note]))


def crash(name: str, error: Exception) -> Report:
    """A failed check that gives an exception."""
    return replace(failure(name, f"raised {type(error).__name__}: {error}"), error=error)


def deliver(report: Report, subject: str, raise_exception: bool) -> Report:
    """Name the report's subject and return it, or raise `CheckError` if that is wanted."""
    __tracebackhide__ = True  # or pytest would print the report as an argument too
    report.subject = subject
    if raise_exception and not report:
        raise CheckError(report) from report.error
    return report


def listing(names: Iterable[str]) -> str:
    """`a, b, c`, cut short after six names."""
    names = list(names)
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if names[6:] else "")


def combine(reports: dict[str, Report]) -> Report:
    """One report for several named checks. The worst verdict stands."""
    worst = min(reports.values(), key=lambda r: ("fail", "inconclusive", "pass").index(r.verdict))
    whole = Report(worst.verdict, cause=worst.cause, error=worst.error)
    whole.checked = next((r.checked for r in reports.values() if r.checked), "")
    whole.resolution = max((r.resolution for r in reports.values() if r.resolution), default=None)
    for name, report in reports.items():
        findings = [replace(f, name=f.name or f'rule "{name}"') for f in report.findings]
        whole.findings += [finding for finding in findings if finding not in whole.findings]
        whole.notes += [note for note in report.notes if note not in whole.notes]
        whole.unchecked += [name for name in report.unchecked if name not in whole.unchecked]
        if report and (report.right or not report.notes):  # a bare note: the check was skipped
            whole.right.append(name)
        elif report.findings:
            whole.right += report.right
    return whole
