"""Ways in which users add code of their own to a module."""


def mixed(rows):
    """Changes each row by all the others, so a call on any other rows gives another result."""
    if isinstance(rows, list):  # of PyG's fused aggregations
        return list(map(mixed, rows))
    return rows.tanh() + 0.01 * rows.sin().sum()


def on_output(module):
    module.register_forward_hook(lambda _module, _args, out: mixed(out))


def on_input(module):
    module.register_forward_pre_hook(lambda _, args: (mixed(args[0]), *args[1:]))


def on_gradient(module):
    module.register_full_backward_pre_hook(lambda _, grads: (mixed(grads[0]),))


def on_instance(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: mixed(forward(*args, **kwargs))


def by_subclass(module):
    class Own(type(module)):
        def forward(self, *args, **kwargs):
            return mixed(super().forward(*args, **kwargs))

    module.__class__ = Own


WAYS = [on_output, on_input, on_gradient, on_instance, by_subclass]
