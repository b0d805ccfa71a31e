"""The remedies for over-squashing, side by side on one data set."""
