"""Finds the labels of a job's input that its output lacks, for --lost-labels."""

from math import prod

import numpy as np

from poolcli.engine.execution import Execution
from poolcli.engine.runner import DistinctLabelCollector, DistinctLabels
from poolcli.engine.scratch import iter_value_blocks
from poolcli.formats.base import Source
from poolcli.model.values import (
    UNSCALED,
    ReductionSpec,
)


def find_lost_labels(
    execution: Execution, reduction: ReductionSpec, unread_source: Source | None, collector: DistinctLabelCollector
) -> list[int | float]:
    """List the input's labels that the output lacks. `unread_source` is the input, if `collector` lacks its labels."""
    input_volume = execution.inputs[0].volume
    (output_grid,) = execution.output_grids
    if unread_source:
        for block in iter_value_blocks(unread_source):
            collector.add_labels(DistinctLabels.from_voxels("read", block))
    stored_labels = collector.list_labels("read", input_volume.dtype)
    output_labels = collector.list_labels("written", reduction.output_dtype)
    if execution.sparsity:
        stored_labels = np.union1d(stored_labels, execution.sparsity.stored_chunks.fill.reshape(1))
    if output_grid.background and collector.written_voxel_count < prod(output_grid.sinks[0].volume.shape):
        output_labels = np.append(output_labels, output_grid.background[0])
    is_nodata = np.isin(stored_labels, np.array(input_volume.nodata_values, stored_labels.dtype))
    is_nan = stored_labels != stored_labels
    stored_labels = stored_labels[~is_nodata & ~is_nan]
    scaling = reduction.scaling
    real_labels = stored_labels if scaling == UNSCALED else stored_labels * scaling.slope + scaling.intercept
    expected_labels = stored_labels if reduction.keeps_scaling else real_labels
    if expected_labels.dtype.kind == "f" and reduction.output_dtype.kind != "f":
        expected_labels = np.rint(expected_labels)
    with np.errstate(all="ignore"):
        is_lost = ~np.isin(expected_labels.astype(reduction.output_dtype), output_labels)
    return [int(label) if float(label).is_integer() else label for label in sorted(real_labels[is_lost].tolist())]
