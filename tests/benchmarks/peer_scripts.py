"""The script that a user would write with each peer: python peer_scripts.py FUNCTION INPUT OUTPUT.

Each function imports only its own libraries.
"""

import sys


def halve_with_simpleitk(source, output):
    import SimpleITK as sitk

    sitk.WriteImage(sitk.BinShrink(sitk.ReadImage(source), [2, 2, 2]), output)


def halve_with_nibabel_tinybrain(source, output):
    import nibabel
    import numpy as np
    import tinybrain

    image = nibabel.load(source)
    halved = tinybrain.downsample_with_averaging(np.asanyarray(image.dataobj).view("u2"), (2, 2, 2))[0]
    nibabel.save(nibabel.Nifti1Image(halved.view("i2"), image.affine @ np.diag([2, 2, 2, 1])), output)


def halve_with_h5py_tinybrain(source, output):
    import h5py
    import tinybrain

    with h5py.File(source) as input_file, h5py.File(output, "w") as output_file:
        halved = tinybrain.downsample_with_averaging(input_file["data"][()].T.view("u2"), (2, 2, 2))[0].T.view("i2")
        output_file.create_dataset("data", data=halved, chunks=(64, 64, 64), compression=1, shuffle=True)


def halve_hdf5_with_dask(source, output):
    import dask.array
    import h5py
    import numpy as np

    with h5py.File(source) as input_file:
        halved = dask.array.coarsen(np.mean, dask.array.from_array(input_file["data"], 128), dict.fromkeys(range(3), 2))
        halved.round().astype("i2").to_hdf5(output, "data", chunks=(64, 64, 64), compression=1, shuffle=True)


def halve_with_numpy_slices(source, output):
    import numpy as np

    volume = np.load(source, mmap_mode="r")
    volume = np.maximum(volume[::2], volume[1::2])
    volume = np.maximum(volume[:, ::2], volume[:, 1::2])
    np.save(output, np.maximum(volume[..., ::2], volume[..., 1::2]))


def halve_with_numpy_planes(source, output):
    import numpy as np

    volume = np.load(source, mmap_mode="r")
    halved = np.lib.format.open_memmap(output, "w+", volume.dtype, tuple(length // 2 for length in volume.shape))
    for z in range(len(halved)):  # plane by plane stays in the cache, and beats slicing the whole volume
        plane = np.maximum(volume[2 * z], volume[2 * z + 1])
        plane = np.maximum(plane[::2], plane[1::2])
        np.maximum(plane[:, ::2], plane[:, 1::2], out=halved[z])
    halved.flush()


def compute_std_with_numpy(source, output):
    import nibabel
    import numpy as np

    image = nibabel.load(source)
    nibabel.save(nibabel.Nifti1Image(np.asanyarray(image.dataobj).std(3, "f4", ddof=1), image.affine), output)


def average_regions_with_numpy(source, atlas, output):
    import nibabel
    import numpy as np

    series = np.asanyarray(nibabel.load(source).dataobj).T
    labels = np.asanyarray(nibabel.load(atlas).dataobj).T
    labels = labels.ravel().astype(np.intp)
    sums = np.array([np.bincount(labels, volume.ravel()) for volume in series])
    np.save(output, (sums / np.bincount(labels))[:, 1:])


def average_regions_with_nilearn(source, atlas, output):
    import numpy as np
    from nilearn.maskers import NiftiLabelsMasker

    np.save(output, NiftiLabelsMasker(atlas, standardize=None).fit_transform(source))


def halve_dicom_with_simpleitk(source, output):
    import SimpleITK as sitk

    series = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(source))
    sitk.WriteImage(sitk.BinShrink(series, [2, 2, 2]), output)


def halve_with_tifffile_tinybrain(source, output):
    import os

    import tifffile
    import tinybrain

    volume = tifffile.imread(source, maxworkers=os.process_cpu_count())
    tifffile.imwrite(output, tinybrain.downsample_with_averaging(volume.T.view("u2"), (2, 2, 2))[0].T.view("i2"))


def compress_with_tifffile(codec, source, output):
    import os

    import numpy as np
    import tifffile

    compression, level = ("zlib", 1) if codec == "gzip" else ("zstd", 3)  # the nearest to poolcli's defaults
    options = {"compression": compression, "compressionargs": {"level": level}, "maxworkers": os.process_cpu_count()}
    tifffile.imwrite(output, np.load(source, mmap_mode="r"), **options)


def build_pyramid_with_tifffile_tinybrain(level_count, source, output):
    import os

    import tifffile
    import tinybrain

    slide = tifffile.imread(source)
    levels = tinybrain.downsample_with_averaging(slide.T[..., None], (2, 2, 1), num_mips=int(level_count))
    options = {"compression": "zlib", "compressionargs": {"level": 1}, "maxworkers": os.process_cpu_count()}
    with tifffile.TiffWriter(output) as writer:
        writer.write(slide, subifds=len(levels), tile=(256, 256), **options)
        for level in levels:
            writer.write(level[..., 0].T, subfiletype=1, tile=(256, 256), **options)


def halve_url_with_tensorstore(source, output):
    import numpy as np
    import tensorstore

    store = tensorstore.open({"driver": "zarr3", "kvstore": source}).result()
    np.save(output, tensorstore.downsample(store, [2, 2, 2], "mean").read().result())


def _get_blosc_codecs():
    import zarr

    return [zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")]


def build_pyramid_with_dask(source, output):
    import dask.array
    import numpy as np
    import zarr

    levels = [dask.array.from_array(np.load(source, mmap_mode="r"), 256, name=False)]
    for _ in range(4):
        levels.append(dask.array.coarsen(np.mean, levels[-1], dict.fromkeys(range(3), 2), dtype="f4"))
    group = zarr.create_group(output)
    stores = [
        group.create_array(
            str(index), shape=level.shape, dtype="i2", chunks=(64, 64, 64), compressors=_get_blosc_codecs()
        )
        for index, level in enumerate(levels)
    ]
    rounded = [levels[0], *(level.round().astype("i2") for level in levels[1:])]
    dask.array.store([level.rechunk(max(64, level.chunksize[0])) for level in rounded], stores, lock=False)


def build_pyramid_with_ngff_zarr(source, output):
    import dask.array
    import ngff_zarr
    import numpy as np

    image = ngff_zarr.to_ngff_image(dask.array.from_array(np.load(source, mmap_mode="r"), 256, name=False), "zyx")
    levels = ngff_zarr.to_multiscales(image, [2, 4, 8, 16], ngff_zarr.Methods.DASK_BIN_SHRINK, 64, cache=False)
    ngff_zarr.to_ngff_zarr(output, levels, version="0.5", compressors=_get_blosc_codecs())


def resample_with_simpleitk(method, source, reference, output):
    import SimpleITK as sitk

    interpolator = {"cubic": sitk.sitkBSpline, "label": sitk.sitkLabelLinear}.get(method, sitk.sitkLinear)
    pixel_type = sitk.sitkUInt8 if method == "label" else sitk.sitkFloat32
    image = sitk.ReadImage(source)
    sitk.WriteImage(
        sitk.Resample(image, sitk.ReadImage(reference), sitk.Transform(), interpolator, 0, pixel_type), output
    )


def warp_with_simpleitk(source, field, output):
    import SimpleITK as sitk

    transform = sitk.DisplacementFieldTransform(sitk.ReadImage(field, sitk.sitkVectorFloat64))
    sitk.WriteImage(sitk.Resample(sitk.ReadImage(source), transform, sitk.sitkLinear, 0, sitk.sitkFloat32), output)


globals()[sys.argv[1]](*sys.argv[2:])
