import hashlib

import torch


def derive_seed(*parts: object) -> int:
    """Hashes its arguments to a seed. With one for each use, no random state need be stored."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def seeded_generator(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))
