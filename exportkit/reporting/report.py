"""What an export changed and what it checked."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

import msgspec

from exportkit.errors import ArtifactError, InputError, VerifyError, listing
from exportkit.reporting.text import counted, row

Status = Literal["passed", "failed", "not run"]
NoteKind = Literal["erased", "lifted", "changed", "shapes"]
NOTABLE_ERROR = 1e-4  # a check that passes with more says why
_REPORT_START = re.compile(rb'\{"backend":"[^"]*","erased"|\{"device":"[^"]*","inputs"')  # or a benchmark's


@dataclass(frozen=True)
class Note:
    """Something that a stage tells the user. `kind` is the field of the report that it goes to."""

    kind: NoteKind
    text: str


def notes_of(kind: NoteKind, texts: Iterable[str]) -> list[Note]:
    return [Note(kind, text) for text in texts]


@dataclass(frozen=True)
class Check:
    """The verdict on one probe on one device."""

    probe: str
    device: str
    status: Status
    detail: str = ""
    error: float | None = None  # the largest difference, relative to the output's magnitude
    essential: bool = False  # unless this one passes, the file counts as unchecked
    # What was run: the file; the model with its wrappers; the plain model, which had no answer; the user's gate.
    # Or nothing was, as the caller gave no reference for a further method.
    kind: Literal["file", "original", "model", "gate", "method"] = "file"

    @property
    def reason(self) -> str:
        """Why it has its status, unless it simply passed."""
        if self.status != "passed" or self.error is None:
            return self.detail
        # Manifests of 0.2.0 and before hold no reason.
        return (self.detail or "within what its precision allows") if self.error > NOTABLE_ERROR else ""


@dataclass(frozen=True)
class LayerError:
    """The file's error after one submodule."""

    module: str
    operator: str
    error: float


@dataclass
class Report:
    """What an export erased, lifted and changed, the shapes that its file takes, and its checks."""

    backend: str
    erased: list[str] = field(default_factory=list)
    lifted: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    shapes: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    layers: list[LayerError] = field(default_factory=list)

    @classmethod
    def of(
        cls, backend: str, notes: Iterable[Note], checks: Iterable[Check], layers: Iterable[LayerError] = ()
    ) -> Report:
        report = cls(backend, checks=list(checks), layers=list(layers))
        for note in dict.fromkeys(notes):
            getattr(report, note.kind).append(note.text)
        return report

    @property
    def status(self) -> Status:
        seen = {check.status for check in self.checks}
        complete = "passed" in seen and all(check.status == "passed" for check in self.checks if check.essential)
        return "failed" if "failed" in seen else "passed" if complete else "not run"

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(check.device for check in self.checks))

    @property
    def headline(self) -> str:
        tally = Counter(check.status for check in self.checks)
        counts = ", ".join(f"{tally[status]} {status}" for status in get_args(Status) if tally[status])
        return f"{self.backend}: {'unchecked' if self.status == 'not run' else self.status} ({counts or 'no checks'})"

    def raise_if_failed(self, subject: str) -> None:
        if failed := next((check for check in self.checks if check.status == "failed"), None):
            fault = "fails the check" if failed.kind == "gate" else "is wrong"
            error = VerifyError(f"{subject} {fault} on {failed.device} ({failed.probe}): {failed.detail}.")
            error.report = self
            raise error

    def _check_rows(self) -> Iterator[tuple[str, str]]:
        """Checks with one device, status and reason share a row."""
        groups: dict[tuple[Status, str, str], list[Check]] = {}
        for check in sorted(self.checks, key=lambda check: check.status != "passed"):
            if check.kind != "model":
                groups.setdefault((check.status, check.device, check.reason), []).append(check)
        for (status, device, reason), checks in groups.items():
            if status != "passed" or checks[0].kind == "gate":
                what = listing(check.probe for check in checks if check.probe != "all")
            else:
                what = counted(len(checks), "check")
            if status == "passed" and (errors := [check.error for check in checks if check.error is not None]):
                what += f", largest relative error {max(errors):.1e}"
            yield status, ": ".join(filter(None, ["" if device == "all" else device, what, reason]))
        if rejected := sum(check.kind == "model" for check in self.checks):
            yield "not run", f"{counted(rejected, 'made-up input')} that the model itself does not accept"

    def __str__(self) -> str:
        rows = [("shapes", re.sub(r" (?=-> )|, (?=valid for )", "\n", line)) for line in self.shapes]
        rows += [
            (title, lead + listing(notes))
            for title, lead, notes in (
                ("erased", "", self.erased),
                ("lifted", "now on the file's own device: ", self.lifted),
            )
            if notes
        ]
        rows += [*(("changed", note) for note in self.changed), *self._check_rows()]
        return "\n".join([self.headline, *(row(title, text) for title, text in rows)])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from exportkit.reporting.html import render

        return render(self, whole_page=False)

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self), indent=1).decode()

    def to_html(self) -> str:
        from exportkit.reporting.html import render

        return render(self, whole_page=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as `.json` or as one self-contained `.html` page."""
        save_as(path, self.to_json, self.to_html)


def check_report_path(path: str | os.PathLike[str]) -> None:
    file = Path(path)
    if file.suffix.lower() not in (".json", ".html"):
        raise InputError(f"A report is saved as .json or .html, not as {os.fspath(path)!r}.")
    if file.suffix.lower() == ".json" and os.path.isfile(file) and file.stat().st_size:
        with file.open("rb") as opened:
            if not _REPORT_START.match(b"".join(opened.read(400).split())):
                raise InputError(f"{file} exists and is not a report; it would be lost.", fix="choose another path.")


def save_as(path: str | os.PathLike[str], as_json: Callable[[], str], as_html: Callable[[], str]) -> None:
    try:
        check_report_path(path)
        Path(path).write_text(as_json() if Path(path).suffix.lower() == ".json" else as_html(), encoding="utf-8")
    except OSError as error:
        raise ArtifactError(f"Cannot write the report: {error}") from error
