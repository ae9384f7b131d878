"""Fast, exact pooling of volumes of any size.

>>> import numpy, poolcli
>>> poolcli.pool(numpy.array([1, 5, 2, 4]), "max", kernel=2)
array([5, 4])
"""

from typing import TYPE_CHECKING

from poolcli.errors import PoolError, UsageError

__version__ = "0.3.0"
__all__ = [
    "PoolError",
    "Report",
    "Step",
    "UsageError",
    "calc",
    "calc_file",
    "convert_file",
    "pool",
    "pool_file",
    "pyramid_file",
    "resample",
    "resample_file",
    "smooth",
    "smooth_file",
    "stats",
    "stats_file",
    "unpool",
    "unpool_file",
]

if TYPE_CHECKING:
    from poolcli.api.arrays import pool, resample, smooth, unpool
    from poolcli.api.calc import calc
    from poolcli.api.files import (
        calc_file,
        convert_file,
        pool_file,
        pyramid_file,
        resample_file,
        smooth_file,
        unpool_file,
    )
    from poolcli.api.stats import stats, stats_file
    from poolcli.jobs.report import Report
    from poolcli.options.steps import Step
else:
    # Imported on first use, so that `poolcli --help` does not import NumPy.
    def __getattr__(name):
        if name in ("pool", "resample", "smooth", "unpool"):
            from poolcli.api import arrays as module
        elif name == "calc":
            from poolcli.api import calc as module
        elif name in ("stats", "stats_file"):
            from poolcli.api import stats as module
        elif name in __all__ and name.endswith("_file"):
            from poolcli.api import files as module
        elif name == "Step":
            from poolcli.options import steps as module
        elif name == "Report":
            from poolcli.jobs import report as module
        else:
            raise AttributeError(f"module 'poolcli' has no attribute {name!r}")
        globals()[name] = getattr(module, name)
        return globals()[name]

    def __dir__():
        return [*__all__, "__version__"]
