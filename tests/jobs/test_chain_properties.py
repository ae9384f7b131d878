"""Random chains, tiles and memory limits give the result of the same steps run one by one.

Scale factors are dyadic, so that the float32 affines of the files between those steps are exact.
"""

from contextlib import nullcontext
from pathlib import Path

import nibabel
import numpy as np
import pytest

import poolcli
from poolcli import Step
from poolcli.engine.planning.resources import override_planner_config
from tests.support import files
from tests.support.grids import make_affine, make_rotation, save_grid
from tests.support.settings import SEED_COUNT, SMALL_PLANNER_CONFIG

EXPRESSIONS = [
    "x > 60",
    "x * 0.5 - 3",
    "clip(x, 10, 100)",
    "where(x > 50, x, 0)",
    "x - min(x)",
    "x / max(abs(x - percentile(x, 40)) + 1)",
    "floor(x) - floor(mean(floor(x)))",
    "x - other",
    "maximum(x, other) > max(other) - 30",
]
CHAIN_EXPRESSIONS = ["input - x", "where(x > input, x, input)", "x - max(input)"]


def choose(rng, choices):
    return choices[rng.integers(len(choices))]


def make_window(rng):
    """Return the options of a random window, and whether it keeps the grid."""
    kind = choose(rng, ["sliding", "sliding", "radius", "strided", "size", "projection", "voxel_size"])
    if kind == "sliding":
        return {"kernel": tuple(rng.choice([1, 3, 5], 3)), "sliding": True, "dilation": choose(rng, [1, 1, 2])}, True
    if kind == "radius":
        return {"radius": int(rng.integers(1, 3))}, True
    if kind == "strided":
        return {"kernel": int(rng.integers(2, 4)), "stride": int(rng.integers(1, 4)), "padding": 1, "ceil": True}, False
    if kind == "size":
        return {"size": tuple(rng.choice([2, 4, 8], 3))}, False
    if kind == "projection":
        return {"global_": True, "axes": int(rng.integers(3))}, False
    return {"shape": tuple(rng.choice([4, 8, 16], 3))}, False


def make_reference_grid(rng, path):
    """Save a grid that overlaps the input's: parallel, flipped and permuted, or oblique."""
    linear = choose(rng, [np.eye(4), np.eye(4), np.diag([-1, 1, 1, 1])[:, [1, 0, 2, 3]], make_rotation(10, 0, 25)])
    spacing = choose(rng, [0.75, 1, 2])
    affine = make_affine(1, [6, 6, 5]) @ linear @ make_affine(spacing, [-6 * spacing] * 3)
    return save_grid(tuple(rng.integers(9, 18, 3)), affine, path)


def save_like_image(path, image, rng, max_value):
    """Save random integers below `max_value` on the spatial grid of `image`, in a random kind of file."""
    values = rng.integers(0, max_value, image.shape[:3]).astype("u1")
    return files.save_volume(path + choose(rng, [".nii", ".nii.gz"]), values, affine=image.affine)


def make_step(rng, index, image, is_on_input_grid):
    """Return a random step for the NIfTI `image`, and whether it keeps the grid."""
    options = {"mask": save_like_image(f"mask{index}", image, rng, 4)} if rng.random() < 0.25 else {}
    kind = choose(rng, ["reducer", "reducer", "calc", "calc", "smooth", "resample", "convert"])
    if kind == "calc":
        expression = choose(rng, EXPRESSIONS + CHAIN_EXPRESSIONS * 2 * bool(index and is_on_input_grid))
        if "other" in expression:
            options["var"] = {"other": save_like_image(f"other{index}", image, rng, 120)}
        return Step("calc", expression, **options), True
    if kind == "smooth":
        return Step("smooth", sigma=f"{choose(rng, [0.5, 1.25])}vox", **options), True
    if kind == "convert":
        return Step("convert", dtype="float64", **options), True
    if kind == "resample":
        interpolation = choose(rng, ["area", "label", "nearest", "linear"] + ["cubic"] * (not options))
        is_oblique = np.count_nonzero(image.affine[:3, :3]) > 3
        if rng.random() < 0.5 and not is_oblique:
            options["like"] = make_reference_grid(rng, f"grid{index}.nii")
        else:
            options["shape"] = tuple(rng.choice([4, 8, 16], 3))
        return Step("resample", interpolation=interpolation, **options), False
    window, keeps_grid = make_window(rng)
    reducers = ["max", "min", "avg", "mode", "fraction"] + ["median", "sum"] * keeps_grid
    return Step(choose(rng, reducers), **window, **options), keeps_grid


def run_step(step, input_path, output_path, **options):
    """Run `step` as a command of its own."""
    options = step.options | options
    if step.command == "calc":
        return poolcli.calc_file(input_path, output_path, step.expression, **options)
    if step.command in ("smooth", "resample", "convert"):
        return getattr(poolcli, f"{step.command}_file")(input_path, output_path, **options)
    return poolcli.pool_file(input_path, output_path, step.command, **options)


def run_random_steps(rng, input_path):
    """Run two to five random steps one by one. Return them, and the path of the last result."""
    steps = []
    path = input_path
    is_on_input_grid = True
    for index in range(rng.integers(2, 6)):
        step, keeps_grid = make_step(rng, index, nibabel.load(path), is_on_input_grid)
        single_step = step
        if step.expression and "input" in step.expression:
            single_step = Step("calc", step.expression.replace("input", "first"), var={"first": input_path})
            single_step.options |= step.options
        run_step(single_step, path, f"result{index}.nii")
        steps.append(step)
        path = f"result{index}.nii"
        is_on_input_grid &= keeps_grid
    return steps, path


@pytest.mark.parametrize("seed", [129, *range(SEED_COUNT or 60)])  # in 129, the composed windows exceed those of step 3
def test_random_chain_equals_steps_run_one_by_one(seed):
    rng = np.random.default_rng(seed)
    shape = (*rng.choice([8, 16], 3), *choose(rng, [(), (), (3,)]))
    values = files.make_noise(shape, choose(rng, ["u1", "i2", "f4"]), seed)
    input_path = files.save_volume(choose(rng, ["in.nii", "in.nii.gz"]), values)
    (first_step, *later_steps), expected_path = run_random_steps(rng, input_path)
    expected = nibabel.load(expected_path)
    # A chain keeps the storage order when a step permutes the axes, so that later sums round in another order.
    tolerance = 1e-6 if any(nibabel.load(path).affine[0, 0] == 0 for path in Path().glob("grid*")) else 0

    small_config = SMALL_PLANNER_CONFIG._replace(
        target_step_bytes=2000, step_byte_limits=(20000,), max_in_memory_intermediate_bytes=choose(rng, [0, 10**6])
    )
    tile = {"x": int(rng.integers(3, 9)), "y": int(rng.integers(3, 9)), "z": int(rng.integers(1, 6))}
    for config, options in ((None, {"memory": "256M"}), (small_config, {}), (small_config, {"tile": tile})):
        output_path = choose(rng, ["out.nii", "out.nii.gz"])
        with override_planner_config(config) if config else nullcontext():
            threads = int(rng.integers(1, 4))
            run_step(first_step, input_path, output_path, then=later_steps, force=True, threads=threads, **options)
        result = nibabel.load(output_path)
        description = f"{[first_step, *later_steps]} with {options}"
        np.testing.assert_allclose(result.dataobj, expected.dataobj, rtol=tolerance, err_msg=description, strict=True)
        np.testing.assert_allclose(result.affine, expected.affine, atol=1e-4, err_msg=description)
