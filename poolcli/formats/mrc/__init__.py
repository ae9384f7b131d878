"""MRC and CCP4 maps, tomograms and image stacks."""
