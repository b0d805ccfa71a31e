"""Every private name of torch or PyG that this package uses."""
