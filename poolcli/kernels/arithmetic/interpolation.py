"""Interpolation between neighboring voxels. The weights apply to `Lanes` and to NumPy arrays alike."""

import math
from typing import Any

from poolcli.kernels.arithmetic.lanes import Lanes, select


def interpolate_linearly(lower: Lanes, upper: Lanes, fraction: Lanes) -> Lanes:
    """Return the value at `fraction` of the way from `lower` to `upper`. At 0, `upper` may be anything."""
    difference = upper - lower
    between = select(abs(difference) < math.inf, lower + fraction * difference, lower + upper)
    return select(fraction > 0, between, lower)


def compute_spline_weights(fraction: Any) -> list[Any]:
    """Return the weights of the four cubic B-spline coefficients around a point, at `fraction` after the second."""
    complement = fraction * -1 + 1
    fraction_squared = fraction * fraction
    complement_squared = complement * complement
    return [
        complement_squared * complement * (1 / 6),
        fraction_squared * (fraction * 0.5 - 1) + 2 / 3,
        complement_squared * (complement * 0.5 - 1) + 2 / 3,
        fraction_squared * fraction * (1 / 6),
    ]
