# An example pipeline: run `make -j4` here. An output appears whole or not at all, so an interrupted
# make never leaves a file that looks finished.
POOLCLI ?= poolcli
# make has already decided that a target is stale, and runs the jobs side by side itself.
FLAGS := --force --threads 1 --memory 256M

SCANS := head
TARGETS := $(foreach s,$(SCANS),derived/$(s)_2mm.nii.gz derived/$(s)_labels_2mm.nii.gz derived/$(s)_mip.png)

all: $(TARGETS)

derived/%_labels_2mm.nii.gz: %_labels.nii.gz
	$(POOLCLI) mode $< -o $@ --voxel-size 2 $(FLAGS)

derived/%_2mm.nii.gz: %.nii.gz
	$(POOLCLI) avg $< -o $@ --voxel-size 2 $(FLAGS)

# One run makes both targets of a pattern rule.
derived/%_mip.png derived/%_depth.nii.gz: %.nii.gz
	$(POOLCLI) max $< -o derived/$*_mip.png --indices derived/$*_depth.nii.gz --global --axes SI $(FLAGS)

.PHONY: all
