"""What a batch leaves for people and for CI: summary.json, index.html and junit.xml."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

import msgspec

from exportkit.batch.freshness import write_whole
from exportkit.errors import InputError


@dataclass(frozen=True)
class Result:
    """One job on one backend. Paths are relative to the output folder."""

    name: str
    backend: str
    status: Literal["exported", "up to date", "failed", "planned"]
    checks: str | None = None  # "passed" or "not run"
    path: str | None = None
    log: str | None = None
    error: str | None = None
    seconds: float = 0.0  # of the whole job


def tally(results: Sequence[Result]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(result.status for result in results).items())


def _junit(results: Sequence[Result]) -> bytes:
    failures = sum(result.status == "failed" for result in results)
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites, "testsuite", name="exportkit", tests=str(len(results)), failures=str(failures)
    )
    for result in results:
        case = ElementTree.SubElement(
            suite, "testcase", classname=result.name, name=result.backend, time=f"{result.seconds:.2f}"
        )
        if result.status == "planned":
            ElementTree.SubElement(case, "error", message="the batch was stopped before this job")
        if result.error:
            text = re.sub(r"[\x00-\x08\x0b-\x1f]", " ", result.error)  # XML cannot hold these
            ElementTree.SubElement(case, "failure", message=text.partition("\n")[0]).text = text
    return ElementTree.tostring(suites, "utf-8", xml_declaration=True)


def check_summaries(out: Path) -> None:
    """Raise if a file that is none of ours bears a summary's name."""
    for name, mark in {"summary.json": b'"results"', "index.html": b"exportkit", "junit.xml": b'"exportkit"'}.items():
        if (file := out / name).is_file() and file.stat().st_size:
            with file.open("rb") as opened:
                if mark not in opened.read(4096):
                    raise InputError(f"{file} is not from a batch; it would be lost.", fix="choose another folder.")


def write_summaries(results: Sequence[Result], out: Path) -> None:
    from exportkit.reporting.html import environment

    summary = {"ok": all(result.path for result in results), "results": results}
    page = environment().get_template("index.html").render(results=results, headline=tally(results), whole_page=True)
    write_whole(out / "summary.json", msgspec.json.format(msgspec.json.encode(summary), indent=1))
    write_whole(out / "index.html", page.encode())
    write_whole(out / "junit.xml", _junit(results))
