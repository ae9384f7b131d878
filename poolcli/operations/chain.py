"""Applies several operations in turn within one step, so that the results between them stay in the step's memory."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from poolcli.errors import add_step_context
from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.model.boxes import Array, Box, append_full_axes, collapse_broadcast_axes, make_slices
from poolcli.model.chain import ChainGeometry
from poolcli.operations.base import MergeableOperation, Operation


class ChainLink(NamedTuple):
    """One operation of a chain. Its first input is the result of the link before it, or the chain's first input."""

    operation: Operation
    bounds: CallBounds
    input_indices: Sequence[int]  # of its other inputs, among those of the chain
    name: str  # for errors


def _slice_whole_volume(array: Array, box: Box) -> Array:
    """Return `box` of `array`, which may be broadcast, and may have a further axis for the layers of a label map."""
    return array[make_slices(collapse_broadcast_axes(append_full_axes(box, array.shape), array.shape))]


class ChainOperation(MergeableOperation[Any]):
    """Runs `links` over `geometry`. The state is that of the last link.

    The first input covers the step's input box. Each other input is a whole volume, which is read when it is sliced,
    and `item_sizes` has its bytes per voxel. If the last link `has_partial_windows`, all others must compute each
    voxel from the same voxel alone.
    """

    def __init__(
        self, links: Sequence[ChainLink], geometry: ChainGeometry, has_partial_windows: bool, item_sizes: Sequence[int]
    ) -> None:
        self._last = links[-1].operation.as_mergeable()
        super().__init__(self._last.order, self._last.output_types)
        self._links = links
        self._geometry = geometry
        self._has_partial_windows = has_partial_windows
        result_bytes = [prod(link.bounds.output_shape) * link.operation.state_bytes for link in links[:-1]]
        # While a link runs, only its own inputs and its result exist. Operations may keep their scratch memory.
        array_bytes = max(
            sum(result_bytes[max(0, position - 1) : position + 1])
            + prod(link.bounds.input_shape) * sum(item_sizes[index] for index in link.input_indices)
            for position, link in enumerate(links)
        )
        self.scratch_bytes = array_bytes + sum(link.operation.scratch_bytes for link in links)

    @property
    def state_bytes(self) -> int:
        return self._last.state_bytes

    def load_kernels(self) -> None:
        for link in self._links:
            link.operation.load_kernels()

    def _slice_inputs(self, link: ChainLink, arrays: Sequence[Array], step_box: Box, box: Box) -> list[Array]:
        """Return `box` of the other inputs of `link`. `step_box` is what the first of `arrays` covers."""
        if link.bounds.geometry.reads_on_demand:
            return [arrays[index] for index in link.input_indices]
        return [
            _slice_whole_volume(arrays[index], box) if index else arrays[0][make_slices(box, step_box)]
            for index in link.input_indices
        ]

    def accumulate_voxels(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> Any:
        # An operation expects exactly its own input box, and that of the composed windows may be larger.
        boxes = [input_box] * len(self._links) if self._has_partial_windows else self._geometry.list_boxes(output_box)
        values_box = boxes[0]
        values = arrays[0] if values_box == input_box else arrays[0][make_slices(values_box, input_box)]
        for link, result_box in zip(self._links[:-1], boxes[1:], strict=False):
            if all(result_box):
                inputs = [values, *self._slice_inputs(link, arrays, input_box, values_box)]
                with add_step_context(link.name):
                    (values,) = link.operation.compute_outputs(inputs, values_box, result_box)
                del inputs  # freed before the next link allocates its result
            else:  # every later window lies outside the volume
                (values,) = link.operation.allocate_outputs(result_box)
            values_box = result_box
        last_link = self._links[-1]
        inputs = [values, *self._slice_inputs(last_link, arrays, input_box, values_box)]
        with add_step_context(last_link.name):
            return self._last.accumulate_voxels(inputs, values_box, output_box)

    def create_state(self, output_box: Box) -> Any:
        return self._last.create_state(output_box)

    def merge_state(self, tile_state: Any, tile_box: Box, step_state: Any, output_box: Box) -> None:
        self._last.merge_state(tile_state, tile_box, step_state, output_box)

    def finalize_state(self, tile_state: Any, tile_box: Box, output_box: Box) -> list[Array]:
        with add_step_context(self._links[-1].name):
            return self._last.finalize_state(tile_state, tile_box, output_box)
