"""Published accuracies in per cent, on seen and on unseen projects: mean ± deviation of five runs.

They are Alon & Yahav's Table 3, from a third party's transcription. Those of Edge-MLP0 and GNN-FiLM
are Brockschmidt's (ICML 2020).
"""

ACCURACIES = {
    ("ggnn", "none"): ("85.7±0.5", "79.3±1.2"),
    ("ggnn", "star"): ("86.3±0.7", "79.1±1.1"),
    ("rgcn", "none"): ("88.3±0.4", "82.9±0.8"),
    ("rgcn", "star"): ("88.4±0.7", "83.8±1.0"),
    ("rgin", "none"): ("87.1±0.1", "81.1±0.9"),
    ("rgin", "star"): ("87.5±0.7", "81.7±1.2"),
    ("mlp1", "none"): ("86.9±0.3", "81.4±0.7"),
    ("mlp1", "star"): ("87.3±0.2", "81.2±0.5"),
    ("rgat", "none"): ("86.9±0.7", "81.2±0.9"),
    ("rgat", "star"): ("87.9±1.0", "82.0±1.9"),
    ("mlp0", "none"): ("86.5±0.2", "80.5±1.4"),
    ("film", "none"): ("87.0±0.2", "81.3±0.9"),
}
# Brockschmidt counts about 130,000 training graphs in the release, and Alon & Yahav 254,360.
FEWEST_TRAINING_GRAPHS = 120_000
