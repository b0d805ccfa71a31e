"""Keeps what a layer remembers of one graph from serving another, and leaves all else it stores.

`suspects` reads the layer's code for attributes that a call may both write and read. Only if there
are any, `trials` runs copies of the layer to see which of them hold on to a graph. `memory` then
empties those for each run on the pairs.
"""
