"""File formats: a row each in `catalog`, and modules behind `base.Source` and `base.Sink`."""
