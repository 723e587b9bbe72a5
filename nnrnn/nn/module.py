"""`Module` and `Parameter`: a tree of objects that own trainable arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MethodType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import compiler
from ..arguments import flag
from ..autograd import Array, Tensor, data_of
from ..autograd.trees import Branch, walk

#: Inside `mode`: the `training` flags that this thread alone sees, by the id of their module.
_private_modes: ContextVar[dict[int, bool] | None] = ContextVar("private_modes", default=None)

#: Inside `functional_call`: the names of the parameters that it has replaced, by their id.
replaced: ContextVar[Mapping[int, str] | None] = ContextVar("replaced", default=None)

_slot: Any = vars(Tensor)["data"]  # which holds a tensor's array
_get_values, _set_values = _slot.__get__, _slot.__set__


class Parameter(Tensor):
    """A tensor that a module trains.

    Args:
        data: The values, which are copied.
        requires_grad: False freezes the parameter.
        dtype: By default float32, or complex64 for complex values.
    """

    compiled = False  # set by `Module.compile`: an optimiser may then update it in native code

    def __init__(
        self,
        data: ArrayLike | Tensor,
        requires_grad: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        values = np.asarray(data_of(data))
        is_complex = values.dtype.kind == "c"
        if dtype is None:
            dtype = np.complex64 if is_complex else np.float32
        elif is_complex and np.dtype(dtype).kind != "c":
            raise TypeError(
                f"data is complex, and dtype={np.dtype(dtype)} would drop its imaginary part. "
                "Pass data.real, or a complex dtype."
            )
        super().__init__(values.astype(dtype, copy=False), requires_grad)

    @property
    def data(self) -> Array:
        """The values. A module that was given others in their place must not read these."""
        if (names := replaced.get()) and id(self) in names:
            raise ValueError(
                f"the module reads {names[id(self)]} through a function or a global "
                "variable, where functional_call cannot replace it. Make that function a method, "
                "or a module."
            )
        return _get_values(self)

    @data.setter
    def data(self, values: Array) -> None:
        _set_values(self, values)

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), vars(self)


class Module(Branch):
    """Anything with parameters. Subclasses set them as attributes and define `forward`.

    Parameters and sub-modules are found in attributes, and in lists, tuples and dicts of them.
    One that is set in two places is tied: it is counted, and trained, once.

    Example:
        ```python
        class Scale(nnrnn.Module):
            def __init__(self, size):
                self.gain = nnrnn.Parameter(np.ones(size))

            def forward(self, x):
                return x * self.gain


        Scale(3)(np.ones((2, 3))).sum().backward()
        ```
    """

    compiled = False

    @property
    def training(self) -> bool:
        """Whether dropout and other training noise are on."""
        private = _private_modes.get()
        if private and id(self) in private:
            return private[id(self)]
        return vars(self).get("training", True)  # type: ignore[no-any-return]

    @training.setter
    def training(self, value: bool) -> None:
        private = _private_modes.get()
        if private and id(self) in private:
            private[id(self)] = value
        else:
            vars(self)["training"] = value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        is_values = isinstance(value, np.ndarray | Tensor) and not isinstance(value, Parameter)
        if is_values and isinstance(vars(self).get(name), Parameter):
            raise TypeError(
                f"{name} is a Parameter, and a {type(value).__name__} in its place would never be "
                f"trained or saved. To set its values, write {name}.data[...] = values."
            )
        super().__setattr__(name, value)

    def with_members(self, contents: dict[str, Any]) -> Self:
        """A copy with `contents` as its attributes. A part's stored method follows the new part."""
        twin = super().with_members(contents)
        if _private_modes.get():
            vars(twin)["training"] = self.training
        for key, member in contents.items():
            if type(member) is MethodType:
                copies = {id(old): contents[name] for name, old in vars(self).items()}
                owner = (copies | {id(self): twin}).get(id(member.__self__), member.__self__)
                vars(twin)[key] = MethodType(member.__func__, owner)
        return twin

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the module's output. Call the module itself, not this method."""
        raise NotImplementedError(f"{type(self).__name__} must define forward()")

    def _named(self, kind: type) -> list[tuple[str, Any]]:
        first: dict[int, tuple[str, Any]] = {}
        for name, member in walk(self):
            if isinstance(member, kind):
                first.setdefault(id(member), (name, member))
        return list(first.values())

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, under the name `""`, and each one below it."""
        return [("", self), *self._named(Module)]

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Each parameter once, frozen ones too, with its dotted name."""
        return self._named(Parameter)

    def parameters(self) -> list[Parameter]:
        """Each parameter once, frozen ones too."""
        return [parameter for _, parameter in self.named_parameters()]

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the parameters: of the real ones, if it has both kinds; float32 if none."""
        dtype = np.dtype(np.float32)
        for _, member in walk(self):
            if isinstance(member, Parameter) and (dtype := member.dtype).kind != "c":
                break
        return dtype

    def zero_grad(self) -> None:
        """Forget the gradients of all parameters."""
        for parameter in self.parameters():
            parameter.grad = None

    def train(self, mode: bool = True) -> Self:
        """Turn dropout and other training noise on, here and below.

        Args:
            mode: False turns them off, as `eval` does.
        """
        for _, module in self.named_modules():
            module.training = flag("mode", mode)
        return self

    def eval(self) -> Self:
        """Turn dropout and other training noise off, here and below."""
        return self.train(False)

    def freeze(self, frozen: bool = True) -> Self:
        """Stop computing gradients for all parameters.

        Args:
            frozen: False starts computing them again.
        """
        for parameter in self.parameters():
            parameter.requires_grad, parameter.grad = not flag("frozen", frozen), None
        return self

    def astype(self, dtype: DTypeLike) -> Self:
        """Convert all parameters in place. A complex one stays complex, at the new precision.

        Args:
            dtype: float32, float64 or, for checks, complex128.
        """
        if np.dtype(dtype).name not in ("float32", "float64", "complex128"):
            raise TypeError(f"dtype must be float32, float64 or complex128, but got {dtype}")
        for parameter in self.parameters():
            is_complex = parameter.dtype.kind == "c"
            target = np.promote_types(dtype, np.complex64) if is_complex else dtype
            parameter.data = parameter.data.astype(target)
            parameter.grad = None
        return self

    def compile(self, enabled: bool = True) -> Self:
        """Run recurrent layers as native loops.

        Each cell is compiled at its first call, and cached on disk.

        Args:
            enabled: False goes back to the NumPy engine.
        """
        if flag("enabled", enabled):
            compiler.require()
        for _, module in self.named_modules():
            module.compiled = enabled
        for parameter in self.parameters():
            parameter.compiled = enabled
        return self

    def expected_shapes(self) -> dict[str, Any]:
        """What the module's sizes imply, by attribute: a checkpoint that disagrees is refused.

        An array is stated by its shape, and any other attribute by its value. The first entry
        must be there. Later arrays may be left out, as a bias may.
        """
        return {}

    def state_dict(self) -> dict[str, np.ndarray]:
        """A copy of every parameter's values. A tied one appears under each of its names."""
        return {name: p.data.copy() for name, p in walk(self) if isinstance(p, Parameter)}

    def load_state_dict(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Copy values in from any mapping of arrays, such as an open `.npz` file.

        Args:
            arrays: The values, by dotted name. A tied parameter needs only one of its names.

        Raises:
            ValueError: With a list of every wrong name, shape or dtype. Nothing is changed.
        """
        if not hasattr(arrays, "keys"):
            raise TypeError(
                f"load_state_dict takes a mapping of arrays, but got a {type(arrays).__name__}. "
                "For a file, pass np.load(path), or use nnrnn.load(path, model)."
            )
        own = {name: p for name, p in walk(self) if isinstance(p, Parameter)}
        given: dict[Parameter, tuple[str, np.ndarray]] = {}
        problems = []
        for name in arrays.keys():  # noqa: SIM118  (a safetensors file has keys but no __iter__)
            if name not in own:
                problems.append(f"{name}: the model has no such parameter")
                continue
            read = getattr(arrays, "get_tensor", None) or arrays.__getitem__
            parameter, array = own[name], np.array(data_of(read(name)), copy=None)
            twin, earlier = given.setdefault(parameter, (name, array))
            if array.shape != parameter.shape:
                problems.append(f"{name}: got shape {array.shape}, expected {parameter.shape}")
            elif not np.can_cast(array.dtype, parameter.dtype, "same_kind"):
                problems.append(f"{name}: got dtype {array.dtype}, expected {parameter.dtype}")
            elif twin != name and not np.array_equal(array, earlier, equal_nan=True):
                problems.append(f"{name}: is tied to {twin}, but their values differ")
        problems += [f"{name}: missing" for name, p in self.named_parameters() if p not in given]
        if any("weight_ih_l0" in problem for problem in problems):
            problems.append("These are PyTorch's names: use nnrnn.interop.from_torch(arrays).")
        if problems:
            raise ValueError("the arrays do not fit this model:\n  " + "\n  ".join(problems))
        # Convert everything first: the arrays may be views of these very parameters.
        for parameter, values in [(p, a.astype(p.dtype)) for p, (_, a) in given.items()]:
            parameter.data[...] = values

    def __repr__(self) -> str:
        """The tree of modules, with their settings and parameter counts."""
        lines, names = [], [name for name, _ in self.named_modules()]
        for name, module in self.named_modules():
            parents = [other for other in names if other and name.startswith(f"{other}.")]
            label = name.removeprefix(f"{parents[-1]}.") if parents else name
            settings = ", ".join(
                f"{key}={value!r}"
                for key, value in vars(module).items()
                if isinstance(value, int | float | str) and value
                if key not in ("training", "compiled") and not key.startswith("_")
            )
            count = sum(parameter.size for parameter in module.parameters())
            lines.append(
                ("  " * (len(parents) + 1) + f"{label}: " if name else "")
                + f"{type(module).__name__}({settings})"
                + (f"  [{count:,} parameters]" if count else "")
            )
        return "\n".join(lines)


@contextmanager
def mode(model: Module, training: bool, *, shared: bool = False) -> Iterator[None]:
    """Put `model` in a mode for the length of a `with` block.

    Other threads see no change, unless it is `shared`. A model that is already training is left
    as it is, so that parts of it can be kept in eval mode.
    """
    before = [(module, module.training) for _, module in model.named_modules()]
    private = {} if shared else {id(module): was_training for module, was_training in before}
    token = _private_modes.set((_private_modes.get() or {}) | private)
    try:
        if not training:
            model.eval()
        elif not model.training:
            model.train()
        yield
    finally:
        for module, was_training in before:
            module.training = was_training
        _private_modes.reset(token)
