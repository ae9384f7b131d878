"""NRRD, attached or detached, with 3D Slicer's segmentations and diffusion-weighted images."""
