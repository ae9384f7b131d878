"""Files of spatial transforms: ITK and ANTs, FreeSurfer, FSL and MRtrix."""
