"""What the doctor finds, as text and as JSON."""

from __future__ import annotations

import dataclasses
import json
import textwrap
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ...experiment.tables import printable

Severity: TypeAlias = Literal['ok', 'skipped', 'warning', 'problem']

_INDENT = ' ' * 11


@dataclass(frozen=True)
class Finding:
    """One line of the doctor's output."""

    severity: Severity
    text: str
    facts: dict[str, object] = field(default_factory=dict)
    """The figures behind it, for the JSON."""

    @classmethod
    def of_error(cls, subject: str, error: Exception) -> Finding:
        """The problem that a check has raised. Only the JSON has its traceback."""
        text = f'{subject}: {type(error).__name__}: {error}'
        return cls('problem', text, {'traceback': ''.join(traceback.format_exception(error))})

    def __str__(self) -> str:
        return f'  {self.severity:9}{textwrap.indent(printable(self.text), _INDENT).lstrip()}'


class Checkup:
    """Collects findings under their headings, and prints each as it comes, so that a hang shows where it is."""

    def __init__(self) -> None:
        self.sections: dict[str, list[Finding]] = {}

    def run(self, heading: str, findings: Iterable[Finding]) -> bool:
        """Run a check, which yields its findings. Returns whether it found no problem."""
        print(f'\n{heading}' if self.sections else heading, flush=True)
        section = self.sections.setdefault(heading, [])

        def add(finding: Finding) -> None:
            section.append(finding)
            print(finding, flush=True)

        try:
            for finding in findings:
                add(finding)
        except Exception as error:  # whatever it is, it is what the user came to learn
            add(Finding.of_error('The check failed', error))
        return all(finding.severity != 'problem' for finding in section)

    def count(self, severity: Severity) -> int:
        """How many findings are of that severity."""
        return sum(finding.severity == severity for section in self.sections.values() for finding in section)

    def summary(self) -> str:
        """`Problems: 0. Warnings: 1.`"""
        return f'Problems: {self.count("problem")}. Warnings: {self.count("warning")}.'

    def to_json(self) -> str:
        """All findings, by heading."""
        sections = {heading: list(map(dataclasses.asdict, found)) for heading, found in self.sections.items()}
        return json.dumps({'problems': self.count('problem'), 'sections': sections}, indent=2) + '\n'
