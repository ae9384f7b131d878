"""Selects between a job's general kernels, which are prebuilt, and its tuned kernels, which must be compiled.

Tuned kernels run if they are cached. Otherwise general kernels run, and once they have taken a noticeable time the
tuned kernels are compiled in the background, for the rest of this process and for later ones.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from poolcli.errors import UsageError
from poolcli.kernels.abi import KernelSpec
from poolcli.kernels.cpu.direct import PREBUILT_VECTOR_BYTES, DirectPipeline, supports_direct_kernel
from poolcli.kernels.cpu.jit import loader
from poolcli.kernels.cpu.pipeline import BoundCall, CallBounds, KernelPipeline
from poolcli.kernels.state_specs import StateSpec
from poolcli.model.boxes import Array, Box, Shape
from poolcli.model.values import ReductionSpec

# Time in general kernels after which tuned ones are compiled. Below it, a user would not notice the saving.
_TUNING_THRESHOLD_SECONDS = 0.1
# Time in general kernels, by the tuned kernels that would replace them. It is summed over the process, so that a
# batch of small jobs reaches the threshold too.
_general_seconds: dict[tuple[KernelSpec, ...], float] = defaultdict(float)

_MIN_REPEATED_CALL_SECONDS = 0.005  # a repeated call counts for at least this, since many more are likely to follow


def _get_forced_tier() -> str:
    """Return the tier that POOLCLI_KERNELS names, or an empty string if it is unset."""
    tier = os.environ.get("POOLCLI_KERNELS", "")
    if tier not in ("", "general", "tuned"):
        raise UsageError(f"POOLCLI_KERNELS must be general or tuned, not {tier!r}")
    return tier


class TierSelector:
    """Decides which tier runs one operation's kernels, and loads the kernels of that tier."""

    def __init__(
        self, tuned_specs: Sequence[KernelSpec], list_general_specs: Callable[[], Sequence[KernelSpec]]
    ) -> None:
        """Load one tier. `list_general_specs` records bytecode, so it is called only if its result is needed."""
        limits = loader.get_active_runtime().limits
        forced_tier = _get_forced_tier()
        self._tuned_specs = tuple(tuned_specs)
        self._may_tune_in_background = limits.allows_background and not forced_tier
        self._is_tuning_started = False
        if forced_tier:
            self._is_tuned = forced_tier == "tuned"
        elif limits.tunes_first:
            self._is_tuned = True
        else:
            self._is_tuned = loader.are_available(tuned_specs) or not loader.are_available(list_general_specs())
        loader.load_kernels(tuned_specs if self._is_tuned else list_general_specs(), limits.process_count)

    def is_tuned(self) -> bool:
        """Return whether the tuned kernels are to run. Once true, it stays true."""
        if self._is_tuning_started and not self._is_tuned:
            self._is_tuned = loader.are_in_memory(self._tuned_specs)
        return self._is_tuned

    @contextmanager
    def measure_general_time(self, min_seconds: float = 0.0) -> Iterator[None]:
        """Count the block's duration, or `min_seconds` if longer, toward starting the background compiler.

        Nothing is counted once the tuned kernels run.
        """
        start_time = time.perf_counter()
        yield
        if self._is_tuned:
            return
        _general_seconds[self._tuned_specs] += max(time.perf_counter() - start_time, min_seconds)
        has_reached_threshold = _general_seconds[self._tuned_specs] >= _TUNING_THRESHOLD_SECONDS
        if has_reached_threshold and self._may_tune_in_background and not self._is_tuning_started:
            self._is_tuning_started = loader.compile_in_background(self._tuned_specs)


class TieredPipeline:
    """Holds a pipeline of each tier, and runs the fastest one that is available. Both give identical results."""

    def __init__(
        self, state: StateSpec, reduction: ReductionSpec, bounds: CallBounds, reduced_axes: Sequence[int]
    ) -> None:
        vector_bytes = loader.get_vector_bytes()
        build_pipeline = partial(KernelPipeline, state, reduction, bounds, reduced_axes)
        self.tuned: DirectPipeline | KernelPipeline
        self.general = build_pipeline(is_general=True, vector_bytes=vector_bytes)
        if supports_direct_kernel(state, bounds, reduced_axes):
            self.tuned = DirectPipeline(state, reduction, bounds)
        else:
            self.tuned = build_pipeline(is_general=False, vector_bytes=vector_bytes)
            if vector_bytes != PREBUILT_VECTOR_BYTES and not _get_forced_tier():
                # Tuned kernels for another register width are faster than general ones, until this CPU's are compiled.
                prebuilt = build_pipeline(is_general=False, vector_bytes=PREBUILT_VECTOR_BYTES)
                if all(map(loader.is_prebuilt, prebuilt.list_specs())):
                    self.general = prebuilt
        self._selector: TierSelector | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_selector": None}

    @property
    def scratch_bytes(self) -> int:
        """The working memory of each thread. It covers both tiers, since a plan must not depend on the tier."""
        return max(self.tuned.scratch_bytes, self.general.scratch_bytes)

    def count_blocks(self, output_shape: Shape) -> int:
        """Return the number of blocks that threads can divide among them in a call for `output_shape`."""
        return self.tuned.count_blocks(output_shape)

    def load_kernels(self) -> TierSelector:
        """Load the kernels of one tier, on the first call, and return the selector that chose it."""
        if self._selector is None:
            self._selector = TierSelector(self.tuned.list_specs(), self.general.list_specs)
        return self._selector

    def bind_boxes(self, input_box: Box, output_box: Box, source: Array, target: Array) -> BoundCall | GeneralTierCall:
        """Prepare a call from `input_box` to `output_box`, for arrays with the strides of `source` and `target`."""
        if self.load_kernels().is_tuned():
            return self.tuned.bind_boxes(input_box, output_box, source, target)
        return GeneralTierCall(
            self, input_box, output_box, self.general.bind_boxes(input_box, output_box, source, target)
        )


class GeneralTierCall:
    """A call of general kernels that measures its time, and switches to tuned kernels once they are compiled."""

    def __init__(self, pipeline: TieredPipeline, input_box: Box, output_box: Box, general_call: BoundCall) -> None:
        self._pipeline = pipeline
        self._input_box = input_box
        self._output_box = output_box
        self._general_call = general_call
        self._tuned_call: BoundCall | None = None
        self._min_seconds = 0.0

    def run(self, sources: Sequence[Array], targets: Sequence[Array], thread_count: int = 1) -> bool:
        """Fill `targets` from `sources` as `BoundCall.run` does, and return whether every value was in range."""
        selector = self._pipeline.load_kernels()
        if self._tuned_call is None and selector.is_tuned():
            self._tuned_call = self._pipeline.tuned.bind_boxes(
                self._input_box, self._output_box, sources[0], targets[0]
            )
        if self._tuned_call:
            return self._tuned_call.run(sources, targets, thread_count)
        with selector.measure_general_time(self._min_seconds):
            is_in_range = self._general_call.run(sources, targets, thread_count)
        self._min_seconds = _MIN_REPEATED_CALL_SECONDS
        return is_in_range
