"""The planner and the traversals, which only compute and need no file."""

import random

import numpy as np
import pytest

from poolcli.engine.planning.memory import GridCost
from poolcli.engine.planning.resources import MIB, ReadProfile, ResourceBudget, WriteProfile
from poolcli.engine.planning.search import plan_pooling
from poolcli.engine.planning.shapes import PlanRequest
from poolcli.engine.traversal import PyramidTraversal, Sparsity, Tiling
from poolcli.formats.base import StoredChunks
from poolcli.model.boxes import make_slices
from poolcli.model.geometry import WindowGeometry
from poolcli.model.windows import AxisWindows
from poolcli.operations.base import InsufficientMemoryError

C_ORDER = (0, 1, 2)
SHAPE = (2000, 2048, 2048)
RAW_INPUT = ReadProfile(SHAPE, C_ORDER, item_size=2)
STREAM_INPUT = ReadProfile(SHAPE, C_ORDER, item_size=2, is_sequential=True)
RAW_OUTPUT = WriteProfile(C_ORDER, item_size=2)


def make_plan(*inputs, kernel=2, stride=2, output=RAW_OUTPUT, partial_state_bytes=8):
    """Return the plan for 256 MiB and 4 threads, after asserting that it fits."""
    geometry = WindowGeometry(
        tuple(AxisWindows.make_fixed(length, min(length, kernel), stride) for length in SHAPE), C_ORDER
    )
    cost = GridCost([output], state_bytes=8, scratch_bytes=MIB)
    budget = ResourceBudget.from_memory_limit(256 * MIB, 4)
    plan = plan_pooling(PlanRequest(geometry, inputs, [output], lambda tiling: cost, partial_state_bytes), budget)
    assert plan.peak_bytes <= budget.max_buffer_bytes
    return plan


def test_plan_for_raw_file_needs_no_scratch_and_reads_each_voxel_once():
    plan = make_plan(RAW_INPUT)
    assert plan.is_input_copied == (False,)
    assert not plan.reorders_outputs
    assert plan.thread_count == 4
    assert plan.io_amplification < 1.2


def test_plan_for_stream_with_small_halo_caches_blocks():
    plan = make_plan(STREAM_INPUT, kernel=3, stride=2)
    assert plan.is_input_copied == (False,)
    assert plan.cached_block_count > 0


def test_plan_for_stream_with_halo_over_limit_makes_scratch_copy():
    assert make_plan(STREAM_INPUT, kernel=31, stride=1).is_input_copied == (True,)


def test_plan_with_chunked_second_input_copies_it_and_counts_its_buffers():
    index_map = ReadProfile((*SHAPE, 3), (0, 1, 2, 3), item_size=8, chunks=(64, 64, 64, 3))
    plan = make_plan(RAW_INPUT, index_map)
    assert plan.is_input_copied == (False, True)
    assert plan.memory_breakdown["read buffers"] == plan.thread_count * np.prod(plan.traversal.read_shape) * (2 + 3 * 8)


def test_plan_with_large_encoders_uses_fewer_threads():
    output = WriteProfile(C_ORDER, item_size=2, chunks=(64, 64, 64), encoder_bytes=20 * MIB)
    assert 1 < make_plan(RAW_INPUT, output=output).thread_count < 4


def test_plan_with_window_over_limit_uses_partial_windows():
    assert make_plan(RAW_INPUT, kernel=2048).traversal.has_partial_windows(0)


def test_plan_with_unsplittable_window_over_limit_raises():
    with pytest.raises(InsufficientMemoryError, match=r"one window .* use --memory \w+ or more"):
        make_plan(RAW_INPUT, kernel=2048, partial_state_bytes=0)


def make_random_sparsity(rng, shape):
    """Return a random set of stored 4x3 chunks, and the mask of the voxels in them."""
    chunk_mask = np.array([[rng.random() < 0.15 for _ in range(0, shape[1], 3)] for _ in range(0, shape[0], 4)])
    voxel_mask = chunk_mask.repeat(4, 0).repeat(3, 1)[: shape[0], : shape[1]]
    stored_chunks = StoredChunks(np.argwhere(chunk_mask), (4, 3), np.array(5))
    return Sparsity(stored_chunks, rng.random() < 0.5), voxel_mask


def get_window_slices(geometry, output_index):
    return make_slices(geometry.get_input_box(tuple(range(index, index + 1) for index in output_index)))


def count_taps(geometry, input_box, output_box):
    """Return, for each window of the 2D `output_box`, how many of its taps lie in `input_box`."""
    axes = zip(geometry.windows, input_box, output_box, strict=True)
    return np.outer(
        *(windows.compute_coverage(input_range, output_range).tap_count for windows, input_range, output_range in axes)
    )


def check_traversal(traversal, geometries, sparsity, stored_mask):
    """Assert that each window gets each tap once, each tile completes once, and no constant hides a stored voxel."""
    tap_counts = [np.zeros(geometry.output_shape, int) for geometry in geometries]
    write_counts = [np.zeros(geometry.output_shape, int) for geometry in geometries]
    used_mask = np.zeros_like(stored_mask)
    for output_index in np.ndindex(geometries[0].output_shape):
        used_mask[get_window_slices(geometries[0], output_index)] = True

    for step in traversal.iter_steps(sparsity, lambda tile: False):
        if step.constant is not None:
            assert not (stored_mask & used_mask)[make_slices(step.input_box)].any()
        for tile, output_box, is_only_update in step.updates:
            grid_index = tile.grid_index
            assert not write_counts[grid_index][make_slices(output_box)].any()
            tap_counts[grid_index][make_slices(output_box)] += count_taps(
                geometries[grid_index], step.input_box, output_box
            )
            write_counts[grid_index][make_slices(tile.box)] += is_only_update
        for tile in step.closed_tiles:
            write_counts[tile.grid_index][make_slices(tile.box)] += 1

    skips_empty_tiles = sparsity is not None and sparsity.skips_empty_tiles
    for geometry, tap_count, write_count in zip(geometries, tap_counts, write_counts, strict=True):
        full_tap_count = count_taps(geometry, map(range, geometry.input_shape), map(range, geometry.output_shape))
        np.testing.assert_array_equal(tap_count, full_tap_count * write_count)
        assert write_count.max() <= 1
        for output_index in np.argwhere(write_count == 0):
            assert skips_empty_tiles
            assert not stored_mask[get_window_slices(geometry, output_index)].any()


@pytest.mark.parametrize("seed", range(40))
def test_tiling_with_random_shapes_covers_every_window_once(seed):
    rng = random.Random(seed)
    shape = (31, 29)
    windows = tuple(AxisWindows.make_fixed(length, rng.randint(2, 9), rng.randint(1, 6), (1, 1)) for length in shape)
    geometry = WindowGeometry(windows, (0, 1))
    tile_shape = tuple(rng.randint(1, length) for length in geometry.output_shape)
    order = tuple(rng.sample(range(2), 2))
    step_shape = tuple(rng.randint(1, length) for length in tile_shape)
    tiling = Tiling(
        geometry, order, geometry.output_shape, tile_shape, step_shape, split_axes=order[: rng.randrange(3)]
    )
    sparsity, stored_mask = make_random_sparsity(rng, shape)
    check_traversal(tiling, [geometry], None, stored_mask)
    check_traversal(tiling, [geometry], sparsity, stored_mask)


@pytest.mark.parametrize("seed", range(20))
def test_pyramid_traversal_with_random_shapes_covers_every_window_of_every_level_once(seed):
    rng = random.Random(seed)
    shape = (61, 50)
    factor = rng.choice([2, 3])
    chunk_length = rng.randint(2, 5)
    geometries = [
        WindowGeometry(tuple(AxisWindows.make_nonoverlapping(length, factor**level) for length in shape), (0, 1))
        for level in range(4)
    ]
    traversal = PyramidTraversal.from_step_shape(
        geometries, order=(0, 1), chunk_shape=(chunk_length, chunk_length), step_shape=(chunk_length, 2 * chunk_length)
    )
    sparsity, stored_mask = make_random_sparsity(rng, shape)
    check_traversal(traversal, geometries, sparsity, stored_mask)
