"""Times a model before and after a change."""
