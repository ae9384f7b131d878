"""The compiled code itself: it has vector instructions, needs no runtime, and reads no page outside the array."""

import platform

import pytest

from tests.kernels.subprocess_checks import check_arrays_at_guard_pages, check_avx2_code, run_isolated


@pytest.mark.skipif(platform.machine() != "x86_64", reason="inspects x86 instructions")
def test_kernels_for_avx2_use_vector_instructions_and_no_runtime():
    run_isolated(check_avx2_code, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2", NUMBA_OPT="0")


@pytest.mark.parametrize("tier", ["general", "tuned"])
def test_kernels_on_array_next_to_unreadable_page_give_same_result(tier):
    run_isolated(check_arrays_at_guard_pages, POOLCLI_KERNELS=tier)
