"""Makes the sample files: a head-like phantom and its label map. Run: python sample_data/generate.py"""

from pathlib import Path

import h5py
import nibabel
import numpy as np
from numpy.typing import NDArray

SHAPE = (80, 96, 64)
SPACING = (2.0, 2.0, 2.5)
SCALP, SKULL, FLUID, GREY, WHITE, VENTRICLE, EYE, VESSEL, LESION = range(1, 10)
BRIGHTNESS = np.array([0, 150, 30, 45, 110, 170, 40, 60, 250, 215])


def make_labels() -> NDArray[np.uint8]:
    """On axes that run to the right, the front and the top, in millimetres from the centre."""
    x, y, z = np.ix_(*((np.arange(n) - (n - 1) / 2) * size for n, size in zip(SHAPE, SPACING, strict=True)))

    def radius(centre: tuple[float, ...], radii: tuple[float, ...], mirrored: bool = False) -> NDArray[np.float64]:
        places = (abs(x) if mirrored else x, y, z)
        return np.sqrt(sum(((p - c) / r) ** 2 for p, c, r in zip(places, centre, radii, strict=True)))

    head = radius((0, -4, 10), (68, 80, 64))
    folds = 0.07 * np.sin(x / 4.5) * np.sin(y / 5.5) * np.cos(z / 5)
    neck, nose = radius((0, -14, -62), (36, 40, 50)), radius((0, 76, -18), (9, 16, 17))
    vessel = np.hypot(abs(x) - 24 - 9 * np.sin(z / 14), y - 10 - 18 * np.cos(z / 22))
    labels = np.zeros(SHAPE, np.uint8)
    for label, inside in (
        (SCALP, (head < 1) | (neck < 1) | (nose < 1)),
        (SKULL, head < 0.93),
        (FLUID, head < 0.86),
        (GREY, (head < 0.81) & ((abs(x) > 1.5) | (z < 30))),
        (WHITE, (head + folds < 0.64) & ((abs(x) > 4) | (z < 22))),
        (VENTRICLE, radius((7, -2, 8), (9, 24, 9), mirrored=True) < 1),
        (EYE, radius((27, 58, -14), (11, 11, 11), mirrored=True) < 1),
        (VESSEL, (vessel < 2.4) & (z < 48)),
        (LESION, radius((-32, -26, 0), (7, 7, 7)) < 1),  # on the left, so that a flip shows
    ):
        labels[inside] = label
    return labels


def main(folder: Path) -> None:
    labels = make_labels()
    noise = np.random.default_rng(0).normal(0, 3, SHAPE) * (labels > 0)
    head = (BRIGHTNESS[labels] + noise).round().clip(0, 255).astype(np.uint8)
    affine = np.diag([*SPACING, 1])
    affine[:3, 3] = [-(n - 1) / 2 * size for n, size in zip(SHAPE, SPACING, strict=True)]
    with h5py.File(folder / "head.h5", "w") as file:
        for stem, name, array in (("head", "raw", head), ("head_labels", "labels", labels)):
            image = nibabel.Nifti1Image(array, affine)
            image.set_qform(affine, "scanner")
            image.header.set_xyzt_units("mm")
            image.header.set_intent("label" if array is labels else "none")
            nibabel.save(image, folder / f"{stem}.nii.gz")
            # HDF5 and NPY users expect z first.
            np.save(folder / f"{stem}.npy", np.ascontiguousarray(array.T))
            dataset = file.create_dataset(name, data=array.T, chunks=(32, 32, 32), compression="gzip")
            dataset.attrs["element_size_um"] = [1000 * size for size in reversed(SPACING)]


if __name__ == "__main__":
    main(Path(__file__).parent)
