"""Talks to torch.compile and torch.func."""

import torch

# Tells the compiler a fact about sizes that it cannot know yet, and checks it at run time.
assume = torch._check
# Checks a bool tensor without a graph break, and without waiting for a GPU.
assert_on_device = torch._assert_async
# Whether the call runs under a transform of torch.func.
is_transformed = torch._C._are_functorch_transforms_active
