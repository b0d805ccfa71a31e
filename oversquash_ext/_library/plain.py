"""Derivatives that no kernel gives, by differentiating an op's plain PyTorch `function`.

The arguments after `function` are those of the rules in `Derivatives`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oversquash_ext._library.autograd import Derivatives, Grads, Needs

# Returns a tensor or a tuple of them.
Plain = Callable[..., Any]


def vjp(function: Plain, grads: Tensor | Grads, needs: Needs, *args: Any) -> Grads:
    """The gradient of each argument that `needs` one."""
    if not (given := _present(grads)):
        return [None] * len(needs)
    _, pullback = _linearize(function, args, needs, lambda outs: {i: outs[i] for i in given})
    return tuple(map(pullback(given)[0].get, range(len(needs))))


def gradients(function: Plain, grad: Tensor, needs: Needs, *args: Any) -> Grads:
    """`vjp` as a backward op returns it, with an empty tensor for each absent gradient."""
    found = vjp(function, grad, needs, *args)
    return [grad.new_empty(0) if part is None else part for part in found]


def jvp(function: Plain, tangents: Grads, *args: Any) -> tuple[Tensor, ...]:
    """The tangent of each output, as the vjp of the vjp: `forward_ad` does not nest."""
    outs, pullback = _linearize(function, args, [part is not None for part in tangents], tuple)
    zeros = tuple(map(torch.zeros_like, outs))
    return torch.func.vjp(pullback, zeros)[1]((_present(tangents),))[0]


def vjp_by_blocks(
    function: Plain, blocks: Sequence[Any], grads: Tensor | Grads, needs: Needs, *args: Any
) -> Grads:
    """`vjp` of the sum of `function(*args, block=block)`, in the memory of one block."""
    if not _present(grads):
        return [None] * len(needs)

    def term(*both: Any, block: Any) -> tuple[Tensor, ...]:
        found = vjp(partial(function, block=block), both[len(args) :], needs, *both[: len(args)])
        return tuple(_present(found).values())

    sums = iter(_SumOfBlocks.apply(term, blocks, *args, *_as_tuple(grads)))
    return [next(sums) if is_needed else None for is_needed in needs]


def jvp_by_blocks(
    function: Plain, blocks: Sequence[Any], tangents: Grads, *args: Any
) -> tuple[Tensor, ...]:
    """`jvp` of the sum of `function(*args, block=block)`, in the memory of one block."""

    def term(*both: Any, block: Any) -> tuple[Tensor, ...]:
        return jvp(partial(function, block=block), both[len(args) :], *both[: len(args)])

    return _SumOfBlocks.apply(term, blocks, *args, *tangents)


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return (values,) if isinstance(values, Tensor) else tuple(values)


def _present(values: Tensor | Grads) -> dict[int, Tensor]:
    return {place: value for place, value in enumerate(_as_tuple(values)) if value is not None}


def _linearize(
    function: Plain, args: Sequence[Any], varies: Needs, select: Callable[[Any], Any]
) -> Any:
    """`torch.func.vjp` of the selected outputs, for a dict of the varying arguments by place."""
    # The wrappers of finished transforms break an inner one, and any op takes them off.
    args = [arg.view_as(arg) if isinstance(arg, Tensor) else arg for arg in args]

    def run(varying: dict[int, Tensor]) -> Any:
        return select(_as_tuple(function(*(varying.get(i, arg) for i, arg in enumerate(args)))))

    return torch.func.vjp(run, {i: args[i] for i, chosen in enumerate(varies) if chosen})


# A sum over blocks saves only its arguments, and each of its derivatives is again such a sum.


def _sum(term: Plain, blocks: Sequence[Any], *args: Any) -> tuple[Tensor, ...]:
    sums = term(*args, block=blocks[0])
    for block in blocks[1:]:
        sums = map(torch.add, tuple(sums), term(*args, block=block))
    return tuple(part.clone() for part in sums)  # A Function's views cannot be changed in place.


def _sum_backward(
    grads: Tensor | Grads, needs: Needs, term: Plain, blocks: Sequence[Any], *args: Any
) -> Grads:
    return None, None, *vjp_by_blocks(term, blocks, grads, needs[2:], *args)


def _sum_jvp(tangents: Grads, term: Plain, blocks: Sequence[Any], *args: Any) -> Grads:
    return jvp_by_blocks(term, blocks, tangents[2:], *args)


def _sum_vmap(info: Any, dims: Any, term: Plain, blocks: Sequence[Any], *args: Any) -> Any:
    return _SumOfBlocks.apply(torch.vmap(term, dims[2:]), blocks, *args), 0


_RULES = Derivatives(_sum_backward, _sum_jvp)
_SumOfBlocks = _RULES.function(
    "sum_of_blocks", forward=_sum, setup_context=_RULES.setup_context, vmap=_sum_vmap
)
