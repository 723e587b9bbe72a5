"""The tape as a Graphviz drawing."""

import json
from itertools import chain
from typing import Any

import numpy as np

from ..autograd import Array, Tensor
from ..autograd.gradients import conjugated
from ..autograd.tape import backpropagate, history

MAX_TENSORS = 2000


def graphviz(loss: Tensor, /, **names: Tensor) -> str:
    """The tape behind a scalar `loss` as Graphviz text, with each tensor's shape and gradient.

    Call it before `loss.backward()`, which frees the tape. It changes no `.grad`, and it
    also shows the gradients of intermediate results, which `backward` does not keep.

    Args:
        loss: The tensor to differentiate.
        **names: Labels for tensors, such as `x=x` or `**dict(model.named_parameters())`.

    Example:
        ```python
        x = nnrnn.Tensor(3.0, requires_grad=True)
        print(nnrnn.plot.graphviz(x * x, x=x))  # draw it with: dot -Tsvg
        ```
    """
    if not (isinstance(loss, Tensor) and loss.requires_grad and loss.size == 1):
        raise ValueError(f"loss must be a scalar tensor that needs a gradient, got {loss!r:.99}")
    numbers = {tensor: number for number, tensor in enumerate(chain(*history([loss])))}
    if len(numbers) > MAX_TENSORS:
        raise ValueError(f"the tape has over {MAX_TENSORS} tensors: draw a shorter sequence")
    if any(tensor.node and tensor.node.backward is None for tensor in numbers):
        raise ValueError("backward() has freed this tape: draw it first, or use retain_graph")
    grads = backpropagate([(loss, np.ones_like(loss.data))], retain_graph=True, keep_all=True)
    labels = {loss: "loss"} | {tensor: name for name, tensor in names.items()}

    lines = ["rankdir=LR", 'node [fontname="Helvetica", fontsize=11, style=filled]']
    ops: dict[Any, str] = {}
    for tensor, number in numbers.items():
        title = f"{labels.get(tensor, '')} {tensor.shape or ''}".strip()
        grad = conjugated(np.asarray(grads.get(tensor, 0.0)))
        rows = [title, _summary("value", tensor.data), _summary("gradient", grad)]
        text, colour = "\n".join(filter(None, rows)), "white" if tensor.node else "#dbeafe"
        lines.append(f't{number} [shape=box, fillcolor="{colour}", label={_quoted(text)}]')
        if node := tensor.node:
            if node not in ops:
                ops[node] = f"op{len(ops)}"
                lines.append(f'{ops[node]} [fillcolor="#fde68a", label={_quoted(node.name)}]')
                lines += [f"t{numbers[s]} -> {ops[node]}" for s in node.inputs if s is not None]
            lines.append(f"{ops[node]} -> t{number}")
    return "digraph tape {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _summary(what: str, array: Array) -> str:
    if np.size(array) == 1:
        return f"{what} {np.asarray(array).item():.4g}"
    return f"{what} norm {np.hypot.reduce(np.abs(array), None, float, initial=0):.4g}"


def _quoted(text: str) -> str:
    return json.dumps(text.replace("&", "&amp;"), ensure_ascii=False)
