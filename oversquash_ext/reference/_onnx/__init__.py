"""Each op in steps that `torch.onnx.export` translates rightly, for any sizes.

A form gives an op's results, but no derivatives. What only a backward pass or a kernel would read
is left empty. The exporter drops every array that nothing reads, and the sort that made it.
Index arrays are int64, since the exporter makes an invalid graph of `x[index]` with an int32 index.
"""

from oversquash_ext.reference._onnx import aggregate, attention, checks, graphs, messages, refusals

__all__ = ["aggregate", "attention", "checks", "graphs", "messages", "refusals"]
