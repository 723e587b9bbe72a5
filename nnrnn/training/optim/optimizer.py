"""`Optimizer`: what all update rules share. The rules themselves are in `methods.py`."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeAlias

import numpy as np

from ... import arguments, compiler
from ...autograd import Array, Tensor
from ...autograd.trees import map_leaves
from ...checkpoint.store import OPTIMIZERS
from .gradients import checked_parameters, mark_applied, record_of, with_gradients

#: Tensors, or groups of them such as `{"params": tensors, "lr": 0.1}`.
Parameters: TypeAlias = Iterable[Tensor] | Iterable[Mapping[str, Any]]

CHUNK = 2**15  # elements updated at a time, so that the passes of one update stay in the cache
_CACHE_LINE = 64  # bytes
_NOT_SETTINGS = ("parameters", "param_groups", "steps", "state", "_packs")


class Optimizer:
    """The base of all optimisers. A subclass names its `slots` and writes `update`.

    Args:
        parameters: The tensors to update. Or a list of groups: dicts that hold tensors under
            `"params"`, and the settings in which those differ from the rest, such as `"lr"`.
        lr: The learning rate.
        weight_decay: This times the weight is added to its gradient.

    Attributes:
        parameters: The tensors to update, each once.
        param_groups: The groups. Their settings may be changed between steps.
        lr: The learning rate of each group that has none of its own. It may be changed too.
        steps: How often each parameter has been updated.
        state: For each parameter, its running averages by slot name.
    """

    #: The names of the arrays kept for each parameter. They start at zero.
    slots: ClassVar[tuple[str, ...]] = ()

    # The settings that this class gives a meaning to, each with the bound that it must stay below.
    # A subclass's other attributes are its own business, whatever their names.
    _bounds: ClassVar[dict[str, Any]] = {"lr": math.inf, "weight_decay": math.inf}

    def __init__(self, parameters: Parameters, lr: float, weight_decay: float = 0.0) -> None:
        self.param_groups = _checked_groups(parameters)
        self.parameters = [p for group in self.param_groups for p in group["params"]]
        self.lr: float = self._checked_setting("lr", lr)
        self.weight_decay: float = self._checked_setting("weight_decay", weight_decay)
        self.steps = [0] * len(self.parameters)
        self.state: list[dict[str, Array]] = [{} for _ in self.parameters]
        self._packs: list[_Pack] = []
        for parameter in self.parameters:
            record_of(parameter)

    def update(self, grad: Array, step: int, *slots: Array) -> Array:
        """Advance `slots` in place, and return the amount to subtract or write it into `grad`.

        Args:
            grad: A copy of the gradient. It is flat and real, and may span several parameters.
            step: The number of this update, from 1.
            *slots: The matching pieces of the running averages.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update()")

    def decay(self, weight: Array, grad: Array) -> None:
        """Apply weight decay, in place: by default as the gradient of an L2 penalty.

        Args:
            weight: A parameter's values.
            grad: A copy of its gradient.
        """
        grad += self.weight_decay * weight

    def zero_grad(self) -> None:
        """Forget the gradients."""
        for parameter in self.parameters:
            parameter.grad = None

    def step(self) -> None:
        """Update each parameter that has a gradient and is not frozen.

        The gradients stay readable, but the next `backward` starts afresh even without `zero_grad`.
        """
        current = with_gradients(self.parameters)
        if not current:
            raise RuntimeError(
                "step() found no parameter with a gradient. Call loss.backward() before "
                "step(), with no zero_grad() in between, on the model that owns these parameters."
            )
        self.lr = float(self.lr)  # a NumPy float64 would round differently
        groups = [self._settings_of(group) for group in self.param_groups]
        for pack in self._pack(current):
            own = groups[pack.group]
            shared = {name: getattr(self, name) for name in own}
            try:
                vars(self).update(own)  # so that `update` reads the group's rate as `self.lr`
                pack.step(self, self.steps[pack.indices[0]] + 1)
            finally:
                vars(self).update(shared)
            for index in pack.indices:
                self.steps[index] += 1
        mark_applied(current)

    def scaled_step(self, factor: float) -> None:
        """Take one `step` with the learning rate of every group scaled, as a schedule does.

        Args:
            factor: What to multiply the rates by. They are put back afterwards.
        """
        factor = arguments.non_negative("the schedule's factor", factor)
        owners = [vars(self), *self.param_groups]
        rates = [(owner, owner["lr"]) for owner in owners if "lr" in owner]
        try:
            for owner, lr in rates:
                owner["lr"] = lr * factor
            self.step()
        finally:
            for owner, lr in rates:
                owner["lr"] = lr

    def _settings_of(self, group: dict[str, Any]) -> dict[str, Any]:
        """The settings that `group` has of its own, checked."""
        own = {}
        for name, value in group.items():
            if name != "params":
                if name in _NOT_SETTINGS or name not in vars(self):
                    raise ValueError(
                        f"a parameter group has {name!r}, but the settings of "
                        f"{type(self).__name__} are {sorted(self.state_dict()['settings'])}"
                    )
                own[name] = self._checked_setting(name, value)
        return own

    def _checked_setting(self, name: str, value: Any) -> Any:
        bound = self._bounds.get(name)
        if isinstance(bound, tuple):
            if len(value) != len(bound):
                raise ValueError(f"{name} must be {len(bound)} numbers, but got {value!r}")
            return tuple(
                map(arguments.non_negative, [f"each of {name}"] * len(bound), value, bound)
            )
        return value if bound is None else arguments.non_negative(name, value, bound)

    def _check_settings(self) -> None:
        for name in self._bounds:
            setattr(self, name, self._checked_setting(name, getattr(self, name)))
        if type(self) in OPTIMIZERS.values():  # a subclass may not have set all its settings yet
            for group in self.param_groups:
                group.update(self._settings_of(group))

    def _pack(self, current: list[Tensor]) -> list["_Pack"]:
        """One pack for each set of parameters with the same group, dtype and number of steps."""
        groups = {p: n for n, group in enumerate(self.param_groups) for p in group["params"]}
        if groups.keys() != set(self.parameters):
            raise ValueError("an optimiser's parameters cannot change; make a new optimiser")
        members: dict[Any, list[int]] = {}
        updated = set(current)
        for index, parameter in enumerate(self.parameters):
            if parameter in updated:
                key = groups[parameter], parameter.dtype, self.steps[index]
                members.setdefault(key, []).append(index)
        known = {(pack.dtype, *pack.indices): pack for pack in self._packs}
        self._packs = [
            known.get((dtype, *indices)) or _Pack(self, group, indices)
            for (group, dtype, _), indices in members.items()
        ]
        return self._packs

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings, step counts and running averages.

        Every attribute of a subclass counts as a setting, private ones too.
        """
        contents = {
            "settings": {k: v for k, v in vars(self).items() if k not in _NOT_SETTINGS},
            "groups": [group | {"params": len(group["params"])} for group in self.param_groups],
            "steps": self.steps,
            "state": self.state,
        }
        return _copied(contents)  # type: ignore[no-any-return]

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Take over saved settings, step counts and averages. On a mismatch, nothing changes.

        Args:
            saved: What `state_dict` returned.
        """
        if not len(saved["state"]) == len(saved["steps"]) == len(self.parameters):
            raise ValueError(
                f"the optimiser's state is for {len(saved['state'])} parameters, "
                f"but it has {len(self.parameters)}"
            )
        for state, parameter in zip(saved["state"], self.parameters, strict=True):
            shapes = {name: slot.shape for name, slot in state.items()}
            if shapes and shapes != (expected := dict.fromkeys(self.slots, parameter.shape)):
                raise ValueError(f"the optimiser's state holds {shapes}, expected {expected}")
        saved = _copied(saved)
        groups = saved.get("groups") or [{"params": len(self.parameters)}]
        sizes = [len(group["params"]) for group in self.param_groups]
        if (saved_sizes := [group["params"] for group in groups]) != sizes:
            raise ValueError(
                f"the optimiser's state is for groups of {saved_sizes} parameters, "
                f"but its groups have {sizes}"
            )
        groups = [
            {"params": own["params"], **self._settings_of(group)}
            for own, group in zip(self.param_groups, groups, strict=True)
        ]
        settings = {
            name: value
            for name, value in saved["settings"].items()
            if name not in _NOT_SETTINGS and not name.startswith("__")
            if name in vars(self) or not callable(getattr(self, name, None))  # never hide a method
        }
        steps, state = [int(count) for count in saved["steps"]], saved["state"]
        vars(self).update(settings, param_groups=groups, steps=steps, state=state, _packs=[])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_packs": []}  # a copy of a view is no longer a view


class _Pack:
    """Parameters laid end to end, so that one NumPy call serves them all.

    On a small model the time of an update goes into making calls, not into arithmetic. The
    optimiser's `state` becomes views of the pack's arrays.
    """

    def __init__(self, optimizer: Optimizer, group: int, indices: list[int]) -> None:
        self.group, self.indices = group, indices
        parameters = [optimizer.parameters[index] for index in indices]
        size, self.dtype = sum(parameter.size for parameter in parameters), parameters[0].dtype
        flat = _aligned_zeros(1 + len(optimizer.slots), size, self.dtype)
        reals = flat.view(flat.real.dtype)  # a complex number is updated as a pair of reals
        self.chunks = [list(reals[:, i : i + CHUNK]) for i in range(0, reals.shape[1], CHUNK)]
        self.pieces: list[tuple[Tensor, Array, list[Array]]] = []
        end = 0
        for index, parameter in zip(indices, parameters, strict=True):
            start, end = end, end + parameter.size
            grad, *slots = (row[start:end].reshape(parameter.shape) for row in flat)
            self.pieces.append((parameter, grad, slots))
            for name, slot in zip(optimizer.slots, slots, strict=True):
                slot[...] = optimizer.state[index].get(name, 0)
                optimizer.state[index][name] = slot
        rules = {
            getattr(method, "__func__", None) for method in (optimizer.update, optimizer.decay)
        }
        built_in = any(rules == {kind.update, kind.decay} for kind in OPTIMIZERS.values())
        self.checked = built_in  # whether `update` is known to act on a gradient
        # Native code pays from this size on. NumPy's calls for a parameter cost 2,000 elements.
        large = size + 2000 * len(indices) > 30_000
        self.may_fuse = built_in and large and self.dtype in (np.float32, np.float64)

    def step(self, optimizer: Optimizer, step: int) -> None:
        """Update these parameters, for the `step`th time."""
        if self.may_fuse and (groups := self._for_native_code()):

            def whole_update(grad: Array, weight: Array, *slots: Array) -> None:
                if optimizer.weight_decay:
                    optimizer.decay(weight, grad)
                optimizer.update(grad, step, *slots)
                weight -= grad

            compiler.run_fused(whole_update, groups)  # one pass, with the same bits as below
        else:
            for parameter, grad, _ in self.pieces:
                grad[...] = parameter.grad
                if optimizer.weight_decay and optimizer.decay(parameter.data, grad) is not None:  # type: ignore[func-returns-value]
                    raise TypeError("decay() must change weight or grad in place, and return None")
            for grad, *slots in self.chunks:
                check = not self.checked and optimizer.lr != 1 and bool(grad.any())
                _update_in_place(optimizer, grad, step, slots, check)
                self.checked |= check
            for parameter, change, _ in self.pieces:
                parameter.data -= change
        if step % 64 == 0:
            # Where the gradient stays zero, as for a rare token, an average decays into the
            # subnormal numbers and sticks there, and arithmetic on those is very slow.
            for slot in (slot for _, *slots in self.chunks for slot in slots):
                slot[abs(slot) < np.finfo(slot.dtype).tiny * 2**12] = 0

    def _for_native_code(self) -> list[tuple[Array, ...]] | None:
        """Each parameter's gradient, values and slots, if compiled and contiguous."""
        if not any(getattr(parameter, "compiled", False) for parameter, _, _ in self.pieces):
            return None
        dtype = self.dtype
        groups = [
            (grad, weight, *slots)
            for parameter, like, slots in self.pieces
            if (weight := parameter.data).flags.carray
            if weight.shape == like.shape == (grad := np.asarray(parameter.grad, dtype, "C")).shape
        ]
        return groups if len(groups) == len(self.pieces) else None


def _aligned_zeros(rows: int, size: int, dtype: np.dtype) -> Array:
    """Rows that each start on a cache line, so that no vector load or store straddles two."""
    stride = -(-size * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE
    memory = np.zeros(rows * stride + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + rows * stride].view(dtype).reshape(rows, -1)[:, :size]


def _update_in_place(
    optimizer: Optimizer, grad: Array, step: int, slots: list[Array], check: bool
) -> None:
    """Leave the amount to subtract in `grad`, whether `update` returns it or writes it there."""
    before = grad.copy() if check else None
    change, name = optimizer.update(grad, step, *slots), type(optimizer).__name__
    if change is not None:
        if getattr(change, "shape", None) != grad.shape:
            raise TypeError(
                f"{name}.update must return the amount to subtract, an array of the shape of "
                f"grad, or None after writing it into grad; it returned {change!r:.60}"
            )
        grad[...] = change
    elif before is not None and np.array_equal(before, grad):
        raise TypeError(
            f"{name}.update returned nothing and left grad as it was, which would ignore lr. "
            "Return the amount to subtract, or change grad in place, as grad *= self.lr does."
        )


def _checked_groups(parameters: Any) -> list[dict[str, Any]]:
    alone = callable(parameters) or isinstance(parameters, Tensor | Mapping)
    given = [parameters] if alone else list(parameters)
    if not any(isinstance(entry, Mapping) for entry in given):
        given = [{"params": given}]
    if not all(isinstance(group, Mapping) and "params" in group for group in given):
        raise TypeError('each group must be a dict such as {"params": tensors, "lr": 0.1}')
    groups = [{**group, "params": tuple(checked_parameters(group["params"]))} for group in given]
    members = [parameter for group in groups for parameter in group["params"]]
    if not members:
        raise ValueError("parameters is empty; pass model.parameters()")
    if len(set(members)) < len(members):
        raise ValueError("a parameter is in two groups, as a tied one may be; keep it in one")
    return groups


def _copied(tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)
