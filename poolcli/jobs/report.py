"""The report that a job returns, and that --json prints."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal


@dataclass
class Report:
    """What a job did, or in a dry run would do. These are the fields of --json, which omits those that are None."""

    input: str
    output: str
    status: Literal["ok", "skipped", "failed"] = "ok"
    error: str | None = None
    inputs: list[str] | None = None  # every input, if several were joined
    dataset: str | None = None
    indices: str | None = None
    commands: list[str] | None = None  # the command of each step of a chain
    input_shape: tuple[int, ...] | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    axes: list[str] | None = None  # the pooled axes; the next four lists have an entry for each
    window: list[float] | None = None  # in input voxels
    spacing: list[float | None] | None = None
    units: list[str | None] | None = None
    uncovered: list[int] | None = None  # trailing slices that no window covers
    levels: list[tuple[int, ...]] | None = None  # the shape of each pyramid level
    lost_labels: list[int | float] | None = None
    # The labels of --labels that do not occur. A pair is the first and the last of a range.
    absent_labels: Sequence[int | float | tuple[int, int]] | None = None
    left_behind: list[str] | None = None  # the input's sidecars and label images that were not copied
    lost_orientation: bool | None = None  # the output format cannot store the input's rotation or flip
    # The input's own spacing and unit, by axis name, where --spacing replaced it.
    replaced_spacing: dict[str, tuple[float, str | None]] | None = None
    resumed: float | None = None  # with --resume, the fraction of the output that an earlier run had written
    rows: int | None = None  # the input's row count in a table of statistics
    plan: dict[str, Any] | None = None
    seconds: float | None = None
