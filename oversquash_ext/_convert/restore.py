from oversquash_ext._convert import patch
from oversquash_ext._convert.find_layers import Model, check_model
from oversquash_ext._convert.scope import scopes_of


def restore(model: Model) -> Model:
    """Undoes `fully_adjacent` and `accelerate`, in place, and returns the model.

    The weights stay as they are now. A model that was never changed is returned as it is.
    """
    check_model(model)
    scopes, changed = scopes_of(model), []
    for name, module in model.named_modules():
        change = patch.change_of(module)
        if change is None:
            continue
        if change.scope not in scopes:
            raise ValueError(
                f"'{name or type(module).__name__}' was changed as part of a larger model. "
                "Restore that model."
            )
        changed.append(module)
    for module in changed:
        patch.undo(module)
    for scope in scopes:
        scope.detach()
    return model
