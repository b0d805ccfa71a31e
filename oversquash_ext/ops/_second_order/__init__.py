"""Second derivatives of attention over all pairs, by dense blocks in linear memory."""

from oversquash_ext.ops._second_order.op import Inputs, Setup, second_order

__all__ = ["Inputs", "Setup", "second_order"]
