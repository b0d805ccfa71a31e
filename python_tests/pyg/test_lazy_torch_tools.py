"""Lazy edges under autocast, checkpointing, transforms, higher derivatives and torch.compile."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lazy_support import (
    a_square,
    assert_exact,
    batch_norm,
    each_change,
    inputs,
    listed,
    messages_change_in_place,
    network,
    results,
    twins,
)

pytestmark = pytest.mark.usefixtures("always_lazy")


@each_change
@pytest.mark.parametrize("message", [network, batch_norm, a_square])
def test_autocast_is_as_accurate_as_in_the_untouched_layer(message, options):
    (model, plain), given = twins(message, options), inputs((9, 1, 12), 90)
    exact = results(plain, given, options)
    given = [own.float() if own.is_floating_point() else own for own in given]

    def errors(module, options):
        module.float().forward = torch.autocast("cpu", torch.bfloat16)(module.forward)
        out, grads, _ = results(module, given, options)
        pairs = zip([out, *grads], [exact[0], *exact[1]], strict=True)
        return out.dtype, torch.stack([(a - b).norm() / b.norm().clamp(min=1) for a, b in pairs])

    (dtype, ours), (expected, theirs) = errors(model, None), errors(plain, options)
    assert dtype == expected
    assert (ours <= 3 * theirs + 0.01).all()
    assert ours.max() < 0.5


@each_change
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_of_the_whole_layer(reentrant, options):
    model, plain = twins(batch_norm, options, max_pairs=0)
    for own in (model, plain):
        own.forward = lambda *given, own=own: checkpoint(
            own.layer, *given[:3], use_reentrant=reentrant
        )
    given = inputs()
    torch.testing.assert_close(results(model, given), results(plain, given, options))


@each_change
def test_inference_mode(options):
    (model, plain), given = twins(messages_change_in_place, options, max_pairs=0), inputs()
    with torch.inference_mode():
        torch.testing.assert_close(model(*map(torch.clone, given)), plain(*listed(given, options)))


@each_change
def test_transforms_and_forward_mode(options):
    (model, plain), (x, *others) = twins(network, options), inputs()

    def derivatives(run):
        with torch.autograd.forward_ad.dual_level():
            dual = run(torch.autograd.forward_ad.make_dual(x, x.cos()))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        return tangent, torch.func.grad(lambda x: run(x).sum())(x), torch.vmap(run)(x[None] * 2)

    torch.testing.assert_close(
        derivatives(lambda x: model(x, *others)),
        derivatives(lambda x: plain(*listed([x, *others], options))),
    )


@each_change
def test_third_derivatives(options):
    (model, plain), (x, *others) = twins(network, options, max_pairs=0), inputs()

    def third(out, x):
        for _ in range(3):
            (out,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
        return out

    x.requires_grad_()
    expected = third(plain(*listed([x, *others], options)), x)
    torch.testing.assert_close(third(model(x, *others), x), expected)


@each_change
def test_compiles_whole(compile_whole, options):
    (model, plain), given = twins(network, options), inputs()
    torch.testing.assert_close(results(compile_whole(model), given), results(plain, given, options))


def test_a_compiled_model_runs_the_layer_outside_when_the_pairs_may_not_fit():
    (model, plain), given = twins(network, {}, max_pairs=0), inputs()
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager")
    torch.testing.assert_close(results(compiled, given), results(plain, given, {}))


@each_change
def test_a_compiled_part_of_the_message(options):
    torch.compiler.reset()
    swish = torch.compile(lambda rows: rows * rows.sigmoid(), backend="aot_eager")
    assert_exact(lambda layer, x, row, col, _: swish(layer.both(x, row, col)), options)
