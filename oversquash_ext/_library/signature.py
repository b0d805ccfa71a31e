"""Derives an op's schema from the annotations of its kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args, get_type_hints

from torch import Tensor

_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", int: "SymInt"}


class _Record(NamedTuple):
    """Where the fields of one NamedTuple lie among the flat arguments."""

    kind: Any
    argument: int
    fields: slice
    required: int  # A field that is None only if the whole record is absent.


class Signature:
    """A kernel's arguments, as it takes them and, flat, as torch's dispatcher does.

    The dispatcher takes no NamedTuple, so `csr: CsrCsc` becomes `csr_target_ptr, csr_sources, ...`.
    A union has the fields of each member, and those of an absent member are None.
    """

    def __init__(self, kernel: Callable[..., Any]) -> None:
        hints = get_type_hints(kernel)
        outputs = len(get_args(hints.pop("return"))) or 1
        self._arguments = len(hints)
        self._singles: list[tuple[int, int]] = []
        self._records: list[_Record] = []
        flat: dict[str, Any] = {}
        for argument, (name, hint) in enumerate(hints.items()):
            records = [kind for kind in get_args(hint) or [hint] if hasattr(kind, "_fields")]
            if not records:
                self._singles.append((argument, len(flat)))
                flat[name] = hint
            for record in records:
                start, fields = len(flat), get_type_hints(record)
                for field, kind in fields.items():
                    flat[f"{name}_{field}"] = kind if record is hint else kind | None
                required = start + [bool(get_args(kind)) for kind in fields.values()].index(False)
                self._records.append(_Record(record, argument, slice(start, len(flat)), required))
        self.names = list(flat)
        arguments = (f"{_TYPES.get(kind) or kind.__name__} {name}" for name, kind in flat.items())
        self.schema = f"({', '.join(arguments)}) -> ({', '.join(['Tensor'] * outputs)})"

    def flatten(self, args: Sequence[Any]) -> list[Any]:
        flat: list[Any] = [None] * len(self.names)
        for argument, place in self._singles:
            flat[place] = args[argument]
        for kind, argument, fields, _ in self._records:
            if isinstance(args[argument], kind):
                flat[fields] = args[argument]
        return flat

    def taking_flat(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Lets the dispatcher call a `function` of the kernel's arguments."""

        def nested(*flat: Any) -> Any:
            args: list[Any] = [None] * self._arguments
            for argument, place in self._singles:
                args[argument] = flat[place]
            for kind, argument, fields, required in self._records:
                if flat[required] is not None:
                    args[argument] = tuple.__new__(kind, flat[fields])
            return function(*args)

        return nested
