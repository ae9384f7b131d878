"""DICOM series and multi-frame files. pydicom supplies the data dictionary, and imagecodecs decodes frames."""
