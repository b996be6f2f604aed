"""``details.json``: what a worker needs, besides the journals, to report on a job and fetch its outputs."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from airflow_hpc_provider.staging.entries import Directive
from airflow_hpc_provider.staging.transfers import Transfer


@dataclass(frozen=True)
class Details:
    record: dict[str, Any] = field(default_factory=dict)
    """The trace fields that are known at submission, with secrets masked."""
    uploads: list[Transfer] = field(default_factory=list)
    """Those that the elements of an array share."""
    inputs: dict[int, list[Transfer]] = field(default_factory=dict)
    """By element; under -1 where all are alike."""
    outputs: dict[int, list[Directive]] = field(default_factory=dict)
    identity: str = ""
    """Equal between tries that do the same work, whatever resources they ask for."""
    earlier: str | None = None
    """The try that holds the results of the elements that this one does not run."""
    cache_entry: str | None = None
    gathered: list[Directive] = field(default_factory=list)
    """Outputs of a script's own array that belong to no one element."""
    stage_on_error: bool = False
    mentions: dict[str, str] = field(default_factory=dict)
    """For the cache, the state before the job of each path that its text mentions."""
    moved: dict[str, str | None] = field(default_factory=dict)
    """The source of each moved input, with its fingerprint from before the job copied it."""

    def inputs_of(self, index: int) -> list[Transfer]:
        return self.inputs.get(index, self.inputs.get(-1, []))

    def outputs_of(self, index: int) -> list[Directive]:
        return self.outputs.get(index, self.outputs.get(-1, []))

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def from_json(cls, text: str) -> Details:
        values = json.loads(text)
        values["uploads"] = [Transfer(*upload) for upload in values["uploads"]]
        values["gathered"] = [Directive(*output) for output in values["gathered"]]
        for name, kind in (("inputs", Transfer), ("outputs", Directive)):
            values[name] = {
                int(index): [kind(*item) for item in items] for index, items in values[name].items()
            }
        return cls(**values)
