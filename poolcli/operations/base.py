"""The base classes of operations. An operation stores no results, so threads and processes can share it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from poolcli.errors import Message, Option, PoolError, format_size
from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.model.boxes import Array, AxisOrder, Box, DType, allocate_array, get_box_shape, make_slices
from poolcli.model.values import ReductionSpec

# Computes all outputs from whole arrays (the voxels, and optionally their mask), on the given number of threads.
type WholeArrayFunction = Callable[[Sequence[Array], int], list[Array]]

# Selects the operation that another one wraps. The last argument says whether windows arrive as partial windows.
type OperationSelector = Callable[[ReductionSpec, CallBounds, bool], Operation]


class Operation(ABC):
    """Computes a box of outputs from a box of inputs that contains their whole windows.

    `order` is the storage order of the results, and `output_types` has the type of each.
    """

    scratch_bytes: int  # the working memory of each thread

    def __init__(self, order: AxisOrder, output_types: Sequence[DType]) -> None:
        self.order = order
        self.output_types = output_types

    @property
    def state_bytes(self) -> int:
        """The bytes that an unfinished tile holds for each output."""
        return sum(dtype.itemsize for dtype in self.output_types)

    @abstractmethod
    def load_kernels(self) -> None:
        """Load the compiled kernels, before the job's buffers are allocated."""

    @abstractmethod
    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        """Return an array over `output_box` for each sink. `arrays` has an array over `input_box` for each input."""

    def allocate_outputs(self, output_box: Box) -> list[Array]:
        """Return an uninitialized array over `output_box` for each of `output_types`."""
        return [allocate_array(get_box_shape(output_box), dtype, self.order) for dtype in self.output_types]

    def bind_whole_array(self, template: Array, fallback: WholeArrayFunction) -> WholeArrayFunction | None:
        """Return a function that computes all outputs in one multithreaded call, or None if tiles are required.

        Its arrays must have the shape and strides of `template`, which kernels can read in place. It may delegate
        a call to `fallback`.
        """
        return None

    def as_mergeable(self) -> MergeableOperation[Any]:
        """Return this operation in the form that the engine runs, in which a tile may take several steps."""
        return MergeableAdapter(self)


class MergeableOperation[State](Operation):
    """An operation whose windows may be split among steps: each step yields a state, and states merge."""

    @abstractmethod
    def create_state(self, output_box: Box) -> State:
        """Return the empty state of `output_box`."""

    @abstractmethod
    def accumulate_voxels(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> State:
        """Return the state of `output_box` from the voxels in `input_box` only, which `arrays` contain."""

    def accumulate_constant(self, value: Array, input_box: Box, output_box: Box) -> State:
        """Return the state of `output_box` for a single input that equals `value` throughout `input_box`."""
        return self.accumulate_voxels([np.broadcast_to(value, get_box_shape(input_box))], input_box, output_box)

    @abstractmethod
    def merge_state(self, tile_state: State, tile_box: Box, step_state: State, output_box: Box) -> None:
        """Merge `step_state`, which covers `output_box`, into `tile_state`, which covers the enclosing `tile_box`."""

    @abstractmethod
    def finalize_state(self, tile_state: State, tile_box: Box, output_box: Box) -> list[Array]:
        """Return an array over `output_box` for each sink, from the complete state of the enclosing `tile_box`."""

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        return self.finalize_state(self.accumulate_voxels(arrays, input_box, output_box), output_box, output_box)

    def as_mergeable(self) -> Self:
        return self


class MergeableAdapter(MergeableOperation[list[Array]]):
    """Assembles a tile from steps that each contain whole windows. The state is the results of `inner`."""

    def __init__(self, inner: Operation) -> None:
        super().__init__(inner.order, inner.output_types)
        self._inner = inner
        self.scratch_bytes = inner.scratch_bytes

    def load_kernels(self) -> None:
        self._inner.load_kernels()

    def create_state(self, output_box: Box) -> list[Array]:
        return self.allocate_outputs(output_box)

    def accumulate_voxels(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        return self._inner.compute_outputs(arrays, input_box, output_box)

    def merge_state(self, tile_state: list[Array], tile_box: Box, step_state: list[Array], output_box: Box) -> None:
        for tile_result, step_result in zip(tile_state, step_state, strict=True):
            tile_result[make_slices(output_box, tile_box)] = step_result

    def finalize_state(self, tile_state: list[Array], tile_box: Box, output_box: Box) -> list[Array]:
        if output_box == tile_box:
            return tile_state
        return [result[make_slices(output_box, tile_box)] for result in tile_state]


class LabelLimit(NamedTuple):
    """The number of distinct labels that fit in memory. It is checked while reading, as no plan can know the count."""

    max_count: int = 2**62

    def validate_count(self, label_count: int) -> None:
        """Raise `InsufficientMemoryError` if `label_count` exceeds the limit."""
        if label_count > self.max_count:
            raise InsufficientMemoryError(f"counting over {self.max_count:,} distinct labels", None)


class InsufficientMemoryError(PoolError):
    """`subject` needs more than the memory limit. `required_bytes` is a limit that suffices, if one is known."""

    def __init__(self, subject: Message, required_bytes: int | None) -> None:
        if required_bytes:
            remedy = t"use {Option('memory', format_size(required_bytes))} or more"
        else:
            remedy = t"increase {Option('memory')}"
        super().__init__(t"{subject} does not fit within the memory limit; {remedy}")
