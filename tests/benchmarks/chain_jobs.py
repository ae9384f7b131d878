"""File-to-file benchmarks of chains of steps."""

import shlex

import nibabel
import numpy as np
import scipy.ndimage

from poolcli.runtime.system import count_usable_cpus
from tests.benchmarks.processes import NIIMATH, POOLCLI_COMMAND, compare_commands, get_input_path, make_inflate_floor
from tests.benchmarks.resampling_jobs import CT_SPACING, MEMORY_LIMIT_BYTES, save_input

LOCAL_STEPS = ("smooth --sigma 1mm", "calc 'x > 650'", "max -k 3 --sliding")
Z_SCORE_STEPS = ("smooth --sigma 1mm", "calc 'clip(x, 0, 700)'", "calc '(x - mean(x)) / std(x)'", "avg -k 2")
_CHECKED_BLOCK = np.s_[200:280, 200:280, 30:70]
_HALO = 8


def format_chain(steps, source, output):
    """Return the arguments of the command that applies `steps` to `source`."""
    return f"{steps[0]} {source} {' '.join(f'--then {shlex.quote(step)}' for step in steps[1:])} -o {output}"


def check_local_steps(source, output, spacing):
    """Assert that a block of `output` is `source` after LOCAL_STEPS, but for voxels that are near the threshold."""
    smoothed = scipy.ndimage.gaussian_filter(
        nibabel.load(source).dataobj[_CHECKED_BLOCK].astype("f4"), 1 / np.array(spacing)
    )
    expected = scipy.ndimage.maximum_filter(smoothed > 650, 3)
    is_equal = expected == nibabel.load(output).dataobj[_CHECKED_BLOCK]
    assert is_equal[(slice(_HALO, -_HALO),) * 3].mean() > 0.99


def measure_against_niimath(title, suffix):
    source = "ct" + suffix
    output = "out/result" + suffix
    save_input(source)
    niimath_steps = f"-p {count_usable_cpus()} -s 1 -thr 650 -bin -dilF -gz {int('gz' in suffix)}"
    return compare_commands(
        title,
        format_chain(LOCAL_STEPS, source, output),
        {"niimath": f"{NIIMATH} {source} {niimath_steps} {output} -odt char"},
        lambda: check_local_steps(source, output, CT_SPACING),
        2.5,
    )


def measure_against_separate_steps(title):
    source = get_input_path("mid", ".nii.gz")
    paths = [source, "out/first.nii.gz", "out/second.nii.gz", "out/result.nii.gz"]
    commands = [
        POOLCLI_COMMAND.format(f"{step} {step_input} -o {step_output}")
        for step, step_input, step_output in zip(LOCAL_STEPS, paths, paths[1:], strict=False)
    ]
    return compare_commands(
        title,
        format_chain(LOCAL_STEPS, source, paths[-1]),
        {"the steps one by one": " && ".join(commands)},
        lambda: check_local_steps(source, paths[-1], (1, 1, 1)),
        2,
        3,
        make_inflate_floor(source),
    )


def measure_under_limit(title, steps):
    arguments = format_chain(steps, get_input_path("big", ".nii"), "out/result.nii")
    row = compare_commands(title, f"{arguments} --memory 256M -q", {}, None, round_count=1)
    return row._replace(meets_goal=row.peak_bytes <= MEMORY_LIMIT_BYTES)


def list_benchmarks():
    """Yield each benchmark as (title, measuring function, *arguments)."""
    for suffix in (".nii", ".nii.gz"):
        yield f"chain: smooth, threshold and dilate a CT, {suffix}", measure_against_niimath, suffix
    yield "chain: the same on a 300 MB .nii.gz", measure_against_separate_steps
    yield "chain: the same on a 2 GB .nii under 256M", measure_under_limit, LOCAL_STEPS
    yield "chain: smooth, clip, z-score and halve a 2 GB .nii under 256M", measure_under_limit, Z_SCORE_STEPS
