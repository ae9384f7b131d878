"""HDF5, and the formats built on it: netCDF-4, NeXus, MATLAB 7.3, Imaris and BigDataViewer."""
