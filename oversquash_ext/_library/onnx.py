"""What `torch.onnx.export` traces in place of each registered op."""

from collections.abc import Callable
from typing import Any, TypeVar

Form = TypeVar("Form", bound=Callable[..., Any])
_FORMS: dict[str, Callable[..., Any]] = {}


def onnx_form(name: str) -> Callable[[Form], Form]:
    """Marks a function of an op's arguments that gives its results in standard ONNX ops."""

    def register(form: Form) -> Form:
        _FORMS[name] = form
        return form

    return register


def run_onnx_form(name: str, args: tuple[Any, ...]) -> Any:
    if name not in _FORMS:
        raise NotImplementedError(
            f"The model needs the op oversquash_ext::{name}, which has no ONNX form. Use "
            "torch.export, which keeps the op."
        )
    return _FORMS[name](*args)
