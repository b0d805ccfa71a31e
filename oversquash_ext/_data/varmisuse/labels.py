"""A node's label as subtokens, and as character codes."""

import re
import string
from functools import lru_cache

LENGTH = 19
_LONGEST_CACHED = 200
_PADDING, _UNKNOWN = 0, 1
_ALPHABET = string.ascii_lowercase + string.digits + ",;.!?:'\"/\\|_@#$%^&*~`+-=<>()[]{}"
_CODES = {character: code for code, character in enumerate(_ALPHABET, 2)}
NUM_CODES = len(_ALPHABET) + 2

# Those that the authors' code leaves whole.
_CSHARP_KEYWORDS = frozenset(
    re.findall(
        r"\w+",
        """abstract as base bool break byte case catch char checked class const continue decimal
        default delegate do double else enum event explicit extern finally fixed float for foreach
        goto if implicit in int interface internal is lock long namespace new null object operator
        out override params private protected public readonly ref return sbyte sealed short sizeof
        stackalloc static string struct switch this throw try typeof uint ulong unchecked unsafe
        ushort using virtual void volatile while""",
    )
)
# A run of digits, a word, or capitals short of the next word. `@$.'"` part from these, while
# other signs stick to them.
_RUN = r"(?:[0-9]+|[A-Z]?[a-z]+|[A-Z]+(?![a-z]))"
_STICKY = r"""[^A-Za-z0-9_\s@$.'"]"""
_SIGNS = r"[^A-Za-z0-9_\s]"
# Runs that sticky signs join, or else signs alone.
_PART = re.compile(
    rf"(?:{_SIGNS}*{_STICKY})?{_RUN}(?:{_STICKY}(?:{_SIGNS}*{_STICKY})?{_RUN})*"
    rf"(?:{_STICKY}{_SIGNS}*)?|{_SIGNS}+"
)


def subtokens(label: str) -> tuple[str, ...]:
    """The distinct parts that have a letter or digit, in lower case."""
    return _split(label) if len(label) <= _LONGEST_CACHED else _split.__wrapped__(label)


@lru_cache(2**14)
def _split(label: str) -> tuple[str, ...]:
    if label in _CSHARP_KEYWORDS:
        return ()
    parts = (part.lower() for part in _PART.findall(label))
    return tuple(dict.fromkeys(part for part in parts if re.search("[a-z0-9]", part)))


def character_codes(label: str) -> bytes:
    codes = (_CODES.get(character, _UNKNOWN) for character in label[:LENGTH].lower()[:LENGTH])
    return bytes(codes).ljust(LENGTH, bytes([_PADDING]))
