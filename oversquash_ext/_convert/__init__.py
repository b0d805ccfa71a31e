"""All that changes a model. Nothing here imports PyG: its layers are known by name."""
