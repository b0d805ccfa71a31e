"""Alon & Yahav's Table 2. The figures without FA are those of Errica et al."""

NAMES = {
    "nostruct": "No Struct",
    "diffpool": "DiffPool",
    "sage": "GraphSAGE",
    "dgcnn": "DGCNN",
    "gin": "GIN",
}

SIZES = {
    "NCI1": {"graphs": 4110, "nodes": 122_747, "features": 37, "folds": 10},
    "ENZYMES": {"graphs": 600, "nodes": 19_580, "features": 21, "folds": 10},
}

# (data set, model, FA): the mean and the standard deviation over the folds, in per cent.
TABLE_2 = {
    ("NCI1", "nostruct", False): (69.8, 2.2),
    ("NCI1", "diffpool", False): (76.9, 1.9),
    ("NCI1", "diffpool", True): (77.6, 1.3),
    ("NCI1", "sage", False): (76.0, 1.8),
    ("NCI1", "sage", True): (77.7, 1.8),
    ("NCI1", "dgcnn", False): (76.4, 1.7),
    ("NCI1", "dgcnn", True): (76.8, 1.5),
    ("NCI1", "gin", False): (80.0, 1.4),
    ("NCI1", "gin", True): (81.5, 1.2),
    ("ENZYMES", "nostruct", False): (65.2, 6.4),
    ("ENZYMES", "diffpool", False): (59.5, 5.6),
    ("ENZYMES", "diffpool", True): (65.7, 4.8),
    ("ENZYMES", "sage", False): (58.2, 6.0),
    ("ENZYMES", "sage", True): (60.8, 4.5),
    ("ENZYMES", "dgcnn", False): (38.9, 5.7),
    ("ENZYMES", "dgcnn", True): (42.8, 5.3),
    ("ENZYMES", "gin", False): (59.6, 4.5),
    ("ENZYMES", "gin", True): (67.7, 5.3),
}
