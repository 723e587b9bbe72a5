"""`functional_call`: a module as a function of its parameters."""

from collections.abc import Mapping
from types import MethodType
from typing import Any

import numpy as np

from .. import arguments
from ..autograd import OPS, Tensor, data_of, map_tensors, needs_grad
from ..autograd.tensor import NUMPY, wrap
from ..autograd.transforms.forward import share_tangent
from ..autograd.transforms.higher_order import variable
from ..autograd.trees import Branch, bind, leaves, members, walk
from .module import Module, Parameter, replaced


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

    # A stored function may refer to the module itself, and not to its copy. A parameter that has
    # been replaced then refuses to be read. A plain array cannot, so it is refused beforehand.
    arrays = [name for name in parameters if isinstance(own[name], np.ndarray)]
    if arrays and _holds_a_function(module):
        raise ValueError(
            f"{arrays[0]} is a plain array, and the module stores a function that might read it "
            "where it cannot be replaced. Make that function a method, or a module."
        )
    if any(id(value) in names for value in leaves((args, kwargs))):  # an argument keeps its values
        args, kwargs = map_tensors(lambda t: _stand_in("an argument", t, t), (args, kwargs))
    token = replaced.set({**(replaced.get() or {}), **names})
    try:
        return twin(*args, **kwargs)
    finally:
        replaced.reset(token)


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
    """Whether there is a callable below `value` that could hold a reference to its arrays."""
    if callable(value) and not isinstance(value, Branch):
        is_method = isinstance(value, MethodType) and id(value.__self__) in above[-1:]
        return not (is_method or value in (*OPS.values(), *NUMPY))
    if id(value) in above:
        return False
    return any(_holds_a_function(member, (*above, id(value))) for _, member in members(value))
