"""Alon & Yahav, "On the Bottleneck of Graph Neural Networks and its Practical Implications"."""

# Training accuracy by depth, from the table in the authors' repository, tech-srl/bottleneck.
FIGURE_3 = {
    "ggnn": {2: 1.0, 3: 1.0, 4: 1.0, 5: 0.60, 6: 0.38, 7: 0.21, 8: 0.16},
    "gat": {2: 1.0, 3: 1.0, 4: 1.0, 5: 0.41, 6: 0.21, 7: 0.15, 8: 0.11},
    "gin": {2: 1.0, 3: 1.0, 4: 0.77, 5: 0.29, 6: 0.20},
    "gcn": {2: 1.0, 3: 1.0, 4: 0.70, 5: 0.19, 6: 0.14, 7: 0.09, 8: 0.08},
}

# Of Figure 4's measured points, only this one is certain: width 512 fits up to depth 7.
FIGURE_4 = {7: 512}
