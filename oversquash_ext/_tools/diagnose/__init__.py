"""What a data set's structure says about over-squashing, before any training."""
