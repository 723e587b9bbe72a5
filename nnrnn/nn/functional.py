"""`functional_call`: a module as a function of its parameters."""

from collections.abc import Mapping
from typing import Any

from .. import arguments
from ..autograd import Tensor, data_of, detach, needs_grad
from ..autograd.modes import grad_enabled, grad_mode
from ..autograd.tape import numbers
from ..autograd.tensor import wrap
from ..autograd.transforms.derivatives import read_from_outside
from ..autograd.transforms.forward import share_tangent
from ..autograd.transforms.higher_order import variable
from ..autograd.trees import Branch, bind, leaves, members, walk
from .module import Module, Parameter


def functional_call(
    module: Module, parameters: Mapping[str, Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `module` with other values in place of some of its parameters. It is not changed.

    Args:
        module: Any module.
        parameters: Tensors or arrays, by the names in `module.named_parameters()`. Computed tensors
            get their gradient. A tied parameter is replaced in all its places.
        *args: The module's arguments.
        **kwargs: Its keyword arguments.

    Example:
        ```python
        layer = nnrnn.Linear(2, 1)
        y = nnrnn.functional_call(layer, {"weight": 2 * layer.weight}, np.ones((3, 2)))
        y.sum().backward()
        assert layer.weight.grad.tolist() == [[6.0, 6.0]]
        ```
    """
    if not isinstance(module, Module):
        raise TypeError(f"module must be a Module, but got a {type(module).__name__}")
    if not isinstance(parameters, Mapping):
        raise TypeError(
            f"parameters must be a dict of values by name, but got a {type(parameters).__name__}"
        )
    own = {name: value for name, value in walk(module) if not isinstance(value, Branch)}
    names: dict[int, str] = {}  # by the id of what is replaced
    for name, value in parameters.items():
        if name not in own:
            raise ValueError(f"the module has no parameter {name!r}. It has {list(own)}.")
        if parameters[first := names.setdefault(id(own[name]), name)] is not value:
            raise ValueError(f"{name} is tied to {first}, but their values differ. Give only one.")
    new = {key: _stand_in(name, parameters[name], own[name]) for key, name in names.items()}
    twin = bind(module, {name: new[id(old)] for name, old in own.items() if id(old) in new})

    # A stored function may refer to the module itself, and not to its copy. The tape shows that.
    start, recording = next(numbers), grad_enabled.get()
    only_to_check = not recording and _holds_a_function(module)
    with grad_mode(recording or only_to_check):
        output = twin(*args, **kwargs)
    given = {id(value) for value in leaves((args, kwargs))}
    for tensor in read_from_outside(leaves(output), start):
        if id(tensor) in names and id(tensor) not in given:
            raise ValueError(
                f"the module reads {names[id(tensor)]} through a function or a global variable, "
                "where it cannot be replaced. Make that function a method, or a module."
            )
    return detach(output) if only_to_check else output


def _stand_in(name: str, value: Any, old: Any) -> Any:
    """`value` as a `Parameter`, so that modules treat it as one. It passes its gradient on."""
    value = arguments.numbers(name, value)
    if value.shape != old.shape:
        raise ValueError(f"{name} has shape {value.shape}, but the parameter has {old.shape}")
    if value.dtype.kind not in "fc":
        value = value.astype(old.dtype)
    if not isinstance(old, Parameter):  # a fixed array, or any weight inside a step
        return value
    tensor = variable(value) if needs_grad(value) else wrap(data_of(value))
    parameter = Parameter.__new__(Parameter)
    for slot in Tensor.__slots__:
        if slot != "__weakref__":
            setattr(parameter, slot, getattr(tensor, slot))
    share_tangent(tensor, parameter)
    return parameter


def _holds_a_function(value: Any, above: tuple[int, ...] = ()) -> bool:
    if callable(value) and not isinstance(value, Branch):
        return True
    if id(value) in above:
        return False
    return any(_holds_a_function(member, (*above, id(value))) for _, member in members(value))
