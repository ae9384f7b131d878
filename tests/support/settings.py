"""The repository's root, the length of seeded searches, and small buffer sizes."""

import os
from pathlib import Path

from poolcli.engine.planning.resources import PlannerConfig

ROOT = Path(__file__).parents[2]
# POOLCLI_TEST_SEEDS=2000 runs a longer search.
SEED_COUNT = int(os.environ.get("POOLCLI_TEST_SEEDS", 0))
# Tiny volumes take the code paths of huge ones under these limits.
SMALL_PLANNER_CONFIG = PlannerConfig(
    target_step_bytes=64,
    step_byte_limits=(400,),
    wide_window_step_byte_limits=(),
    pyramid_step_byte_limits=(0,),
    step_overhead_bytes=0,
    max_whole_window_bytes=48,
    stream_read_block_bytes=40,
    chunked_read_block_bytes=24,
    raw_read_block_bytes=16,
    write_block_bytes=64,
    scan_slab_bytes=90,
    default_chunk_voxels=50,
    max_in_memory_copy_bytes=100,
    max_in_memory_intermediate_bytes=100,
    max_direct_transpose_bytes=100,
)
