"""TIFF: ImageJ, OME and BigTIFF files, and file series. tifffile interprets tags and decodes strips."""
