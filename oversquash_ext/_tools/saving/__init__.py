"""`save` and `load`, which keep how a model was changed beside its weights."""
