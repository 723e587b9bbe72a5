import importlib
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info
from onnx.numpy_helper import from_array

import nnrnn
from nnrnn.interop import from_onnx, state_from_torch
from tests.interop.parity import close

ROLES = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
RNG = np.random.default_rng(0)
X = RNG.standard_normal((5, 3, 2), np.float32)


def random(*shape):
    return RNG.uniform(-1, 1, shape).astype(np.float32)


def weights(op="LSTM", directions=1, roles="WRB"):
    rows = {"LSTM": 16, "GRU": 12, "RNN": 4}[op]
    shapes = {"W": (rows, 2), "R": (rows, 4), "B": (2 * rows,), "P": (12,)}
    return {role: random(directions, *shapes[role]) for role in roles}


def info(name, array=X):
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return make_tensor_value_info(name, code, [None] * array.ndim)


def recurrent(op, roles, outputs=("Y",), **attributes):
    inputs = [role if role in ("X", *roles) else "" for role in ROLES[: 8 if op == "LSTM" else 6]]
    return make_node(op, inputs, outputs, **{"hidden_size": 4, **attributes})


def graph_of(nodes, stored, fed=None, outputs=("Y",)):
    inputs = [info(name, array) for name, array in ({"X": X} if fed is None else fed).items()]
    tensors = [from_array(np.asarray(array), name) for name, array in stored.items()]
    outputs = [make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    return make_graph(nodes, "test", inputs, outputs, tensors)


def model_of(*graph, opset=17, **options):
    opsets = [make_opsetid("", opset)]
    return make_model(graph_of(*graph, **options), opset_imports=opsets, ir_version=8)


def single(op="LSTM", stored=None, **attributes):
    stored = weights(op) if stored is None else stored
    return model_of([recurrent(op, stored, **attributes)], stored)


def only(model):
    (layer,) = from_onnx(model).values()
    return layer


def as_the_node_gives(layer, fed, layout=0):
    """Y, Y_h and Y_c, from the inputs of a node."""
    x = fed["X"] if layout else fed["X"].swapaxes(0, 1)
    start = [fed[role].swapaxes(0, layout) for role in ("initial_h", "initial_c") if role in fed]
    y, end = layer(x, state_from_torch(layer, start or None), lengths=fed.get("sequence_lens"))
    sides = end if isinstance(layer, nnrnn.Bidirectional) else [end]
    y = y.data.reshape(*y.shape[:2], len(sides), -1)
    ends = [np.stack([part.data for part in parts], layout) for parts in zip(*sides, strict=True)]
    return [y if layout else y.transpose(1, 2, 0, 3), *ends]


def run(model, fed):
    runtime = pytest.importorskip("onnxruntime")
    return runtime.InferenceSession(model.SerializeToString()).run(None, fed)


def same_weights(layer, other):
    assert repr(layer) == repr(other)
    for a, b in zip(layer.parameters(), other.parameters(), strict=True):
        close(a, b, 0)


@pytest.mark.parametrize(
    "engine", ["numpy", pytest.param("compiled", marks=pytest.mark.slow)], indirect=True
)
def test_onnxs_own_node_tests_pass(engine):
    for op in ("lstm", "gru", "rnn"):
        importlib.import_module(f"onnx.backend.test.case.node.{op}")
    cases = onnx.backend.test.case.node._NodeTestCases  # collecting would build every operator's
    cases = [case for case in cases if case.model.graph.node[0].op_type in ("LSTM", "GRU", "RNN")]
    assert len(cases) >= 18
    for case in cases:
        (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
        fed = dict(zip(filter(None, node.input), inputs, strict=True))
        model = model_of([node], {role: fed[role] for role in "WRBP" if role in fed}, fed)
        layout = any(a.name == "layout" and a.i for a in node.attribute)
        results = as_the_node_gives(engine(only(model)), fed, int(layout))
        wanted = [result for result, name in zip(results, node.output, strict=False) if name]
        for result, expected in zip(wanted, outputs, strict=True):
            np.testing.assert_allclose(result, expected, 1e-5, 1e-6, err_msg=case.name)


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "roles", "attributes"),
    [
        ("LSTM", "WRB", {"input_forget": 0}),
        ("LSTM", "WR", {}),
        ("LSTM", "WRBP", {}),
        ("GRU", "WRB", {}),
        ("GRU", "WRB", {"linear_before_reset": 1}),
        ("GRU", "WR", {"linear_before_reset": 1}),
        ("RNN", "WRB", {}),
        ("RNN", "WRB", {"activations": ["Relu", "Tanh"]}),
    ],
)
def test_random_weights_and_ragged_lengths_match_onnx_runtime(op, roles, attributes, direction):
    count, parts = 1 + (direction == "bidirectional"), "hc" if op == "LSTM" else "h"
    stored, outputs = weights(op, count, roles), ["Y", *(f"Y_{part}" for part in parts)]
    fed = {"X": X, "sequence_lens": np.array([2, 5, 1], np.int32)}
    fed |= {f"initial_{part}": random(count, 3, 4) for part in parts}
    node = recurrent(op, stored | fed, outputs, direction=direction, **attributes)
    model = model_of([node], stored, fed, outputs=outputs)
    for ours, theirs in zip(as_the_node_gives(only(model), fed), run(model, fed), strict=True):
        close(ours, theirs, 1e-5)


def test_every_imported_parameter_gets_a_gradient():
    layer = only(single(stored=weights("LSTM", 2, "WRBP"), direction="bidirectional"))
    layer(X)[0].sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())


@pytest.mark.parametrize("opset", [1, 7, 9, 11, 13, 22])
def test_weights_may_be_computed_from_constants_in_any_opset(opset):
    stored = weights()
    wide = np.concatenate([random(3, 2), stored["W"][0]])
    halves = dict(zip("ab", np.split(stored["B"], 2, axis=1), strict=True))
    raw = {"wide": wide, "start": [3], "end": [99], "axes": [0], **halves}
    nodes = [
        make_node("Slice", ["wide"], ["w"], starts=[3], ends=[99], axes=[0])
        if opset < 10
        else make_node("Slice", ["wide", "start", "end", "axes"], ["w"]),
        make_node("Unsqueeze", ["w"], ["W"], axes=[0])
        if opset < 13
        else make_node("Unsqueeze", ["w", "axes"], ["W"]),
        make_node("Constant", [], ["r"], value=from_array(stored["R"].swapaxes(1, 2))),
        make_node("Transpose", ["r"], ["R"], perm=[0, 2, 1]),
        make_node("Concat", ["a", "b"], ["B"], axis=1),
        recurrent("LSTM", stored),
    ]
    same_weights(only(model_of(nodes, raw, opset=opset)), only(single(stored=stored)))


def test_nodes_in_subgraphs_see_their_own_and_the_outer_constants():
    outer, inner = weights(), weights()
    node = recurrent("LSTM", outer, name="rnn")
    branch = make_node(
        "If",
        ["X"],
        ["Y"],
        else_branch=graph_of([node], {}, {}),
        then_branch=graph_of([node], {"W": inner["W"]}, {}),
    )
    loop = make_node("Loop", ["", ""], ["Y"], body=graph_of([branch], {"R": outer["R"]}, {}))
    layers = from_onnx(model_of([loop], {"W": outer["W"], "B": outer["B"]}))
    assert list(layers) == ["rnn", "rnn#2"]
    same_weights(layers["rnn"], only(single(stored=outer)))
    same_weights(layers["rnn#2"], only(single(stored=outer | {"W": inner["W"]})))


def test_nodes_in_local_functions_are_found():
    stored, opsets = weights(), [make_opsetid("", 17)]
    body = [recurrent("LSTM", stored)]
    model = model_of([make_node("MyLSTM", list("XWRB"), ["Y"], domain="local")], stored)
    model.functions.append(onnx.helper.make_function("local", "MyLSTM", "XWRB", "Y", body, opsets))
    model.opset_import.append(make_opsetid("local", 1))
    same_weights(only(model), only(single(stored=stored)))


def test_no_node_is_lost_to_an_empty_or_repeated_name():
    stored = weights()
    names = [("", ["", "h"]), ("a", "1"), ("a#2", "2"), ("a", "3")]
    nodes = [recurrent("LSTM", stored, outputs, name=name) for name, outputs in names]
    assert list(from_onnx(model_of(nodes, stored))) == ["h", "a", "a#2", "a#3"]


@pytest.mark.parametrize(("dtype", "kept"), [("f2", "f4"), ("f8", "f8")])
def test_float64_is_kept_and_float16_is_widened(dtype, kept):
    stored = {role: array.astype(dtype) for role, array in weights("RNN").items()}
    cell = only(single("RNN", stored)).cell
    assert cell.dtype == kept
    close(cell.bias, stored["B"].reshape(2, 4).astype(kept).sum(axis=0), 0)


def test_external_data_is_read_and_named_when_it_is_missing(tmp_path):
    stored, path = weights(), tmp_path / "model.onnx"
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(single(stored=stored), path, **options)
    same_weights(only(path), only(single(stored=stored)))
    with pytest.raises(ValueError, match=r"(?i)external"):
        from_onnx(onnx.load(path, load_external_data=False))
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(ValueError, match=r"model\.onnx.*weights\.bin"):
        from_onnx(path)


@pytest.mark.slow
@pytest.mark.parametrize("expanded", [False, True])
def test_a_stored_initial_state_becomes_the_layers_own(expanded):
    stored, start = weights("LSTM", 2), random(2, 1, 4)
    nodes = [recurrent("LSTM", [*stored, "initial_c"], direction="bidirectional")]
    if expanded:
        stored |= {"start": start, "one": [1]}
        nodes[:0] = [
            make_node("Shape", ["X"], ["batch"], start=1, end=2),
            make_node("Concat", ["batch", "one"], ["shape"], axis=0),
            make_node("Expand", ["start", "shape"], ["initial_c"]),
        ]
    else:
        stored["initial_c"] = start.repeat(3, axis=1)
    model = model_of(nodes, stored)
    close(as_the_node_gives(only(model), {"X": X})[0], run(model, {"X": X})[0], 1e-5)


@pytest.mark.parametrize("rank", [2, 3, 4])
def test_a_learnt_state_is_found_behind_a_deep_network_of_any_rank(rank):
    stored, start = weights(), random(1, 1, 4)
    nodes = [make_node("Relu", [f"x{i}"], [f"x{i + 1}"]) for i in range(1000)]
    nodes += [
        make_node("Identity", ["x1000"], ["X"]),
        make_node("Shape", ["x1000"], ["sizes"]),
        make_node("Gather", ["sizes", "last"], ["batch"]),
        make_node("Concat", ["batch", "one"], ["shape"], axis=0),
        make_node("CastLike", ["start", "X"], ["cast"]),
        make_node("Expand", ["cast", "shape"], ["initial_h"]),
        make_node("Cast", ["x1000"], ["sequence_lens"], to=TensorProto.INT32),
        recurrent("LSTM", [*stored, "sequence_lens", "initial_h"]),
    ]
    stored |= {"start": start, "one": [1], "last": [rank - 1]}
    layer = only(model_of(nodes, stored, {"x0": np.zeros((1,) * rank, np.float32)}))
    close(layer.initial_state["h"], start[0, 0], 0)


def test_a_state_that_is_computed_from_the_inputs_size_is_not_taken_for_a_stored_one():
    nodes = [
        make_node("Shape", ["X"], ["steps"], end=1),
        make_node("Cast", ["steps"], ["count"], to=TensorProto.FLOAT),
        make_node("Div", ["start", "count"], ["initial_h"]),
        recurrent("LSTM", [*weights(), "initial_h"]),
    ]
    assert not only(model_of(nodes, weights() | {"start": random(1, 1, 4)})).initial_state


@pytest.mark.parametrize("opset", [10, 13, 21])
def test_weights_that_are_stored_as_integers_are_read(opset):
    stored, codes = weights(), RNG.integers(0, 256, (1, 16, 2), np.uint8)
    nodes = [
        make_node("DequantizeLinear", ["codes", "scale", "zero"], "W"),
        recurrent("LSTM", "WRB"),
    ]
    raw = {"codes": codes, "scale": np.float32(1 / 64), "zero": np.uint8(128)}
    model = model_of(nodes, raw | {role: stored[role] for role in "RB"}, opset=opset)
    stored["W"] = codes.astype(np.float32) / 64 - 2
    same_weights(only(model), only(single(stored=stored)))


@pytest.mark.slow
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_a_quantised_lstm_comes_in_as_floats_when_asked(direction, per_channel, tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")
    stored, path = weights("LSTM", 1 + (direction != "forward")), tmp_path / "small.onnx"
    model = single(stored=stored, direction=direction)
    original = only(model)
    quantization.quantize_dynamic(model, path, per_channel=per_channel)
    with pytest.raises(ValueError, match=r"DynamicQuantizeLSTM.*dequantize=True"):
        from_onnx(path)
    (layer,) = from_onnx(path, dequantize=True).values()
    for ours, theirs in zip(layer.parameters(), original.parameters(), strict=True):
        close(ours, theirs, 1 / 250)  # half a step of the rounding


def with_stored_lengths(lengths, steps, layout=0):
    model = single(stored=weights() | {"sequence_lens": np.int32(lengths)}, layout=layout)
    if steps:
        model.graph.input[0].type.tensor_type.shape.dim[layout].dim_value = steps
    return model


def test_stored_zeros_add_nothing():
    stored, zeros = weights(), {"initial_h": np.zeros((1, 3, 4), np.float32)}
    same_weights(only(single(stored=stored | zeros)), only(single(stored=stored)))


@pytest.mark.parametrize("layout", [0, 1])
def test_stored_lengths_are_taken_only_if_they_are_known_to_be_whole(layout):
    assert type(only(with_stored_lengths([5, 5, 5], 5, layout))) is nnrnn.Recurrent
    for lengths, steps in [([3, 3, 3], 5), ([5, 5, 5], None), ([5, 5, 4], 5)]:
        with pytest.raises(ValueError, match="sequence_lens is fixed"):
            from_onnx(with_stored_lengths(lengths, steps, layout))


@pytest.fixture
def linked(tmp_path):
    """The weights of a model that lies in a cache as a model hub keeps it, and its path there."""
    if sys.platform == "win32":
        pytest.skip("symbolic links need privileges on Windows")
    stored, blobs, snapshot = weights(), tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(single(stored=stored), snapshot / "model.onnx", **options)
    for name, blob in {"model.onnx": "1f", "weights.bin": "2e"}.items():
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../blobs/{blob}")
    return stored, snapshot / "model.onnx"


def test_external_data_is_read_through_links_into_the_models_own_folder(linked):
    stored, path = linked
    same_weights(only(path), only(single(stored=stored)))
    same_weights(only(str(path)), only(single(stored=stored)))


def test_a_link_to_any_other_folder_is_refused(linked, tmp_path):
    (tmp_path / "blobs/2e").rename(tmp_path / "elsewhere")
    (tmp_path / "blobs/2e").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ValueError, match=r"weights\.bin"):
        from_onnx(linked[1])


@pytest.mark.slow
def test_the_zero_state_of_old_pytorch_exports_is_understood():
    stored = weights()
    nodes = [
        make_node("ConstantFill", ["shape"], ["initial_h"], input_as_shape=1),
        recurrent("LSTM", [*stored, "initial_h"]),
    ]
    model = model_of(nodes, stored | {"shape": [1, 3, 4]}, opset=7)
    same_weights(only(model), only(single(stored=stored)))


def fed_weights(*nodes):
    stored = weights()
    return model_of([*nodes, recurrent("LSTM", stored)], {"R": stored["R"], "B": stored["B"]})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (single(clip=3.0, name="enc"), "'enc'.*clip=3"),
        (single(input_forget=1), "input_forget=1"),
        (single(novelty=1), "novelty"),
        (single(activations=["HardSigmoid", "Tanh", "Tanh"]), "activations.*hardsigmoid"),
        (single("GRU", activations=["Sigmoid", "Relu"]), "activations"),
        (single("RNN", activations=["Sigmoid"]), "activations"),
        (single(direction="sideways"), "direction"),
        (single(direction="bidirectional"), r"W has shape \(1, 16, 2\)"),
        (single(hidden_size=3), "W has shape"),
        (single(stored=weights(roles="W")), "W and R"),
        (single(stored=weights() | {"initial_h": random(1, 3, 4)}), "initial_h"),
        (single(stored=weights() | {"sequence_lens": np.int32([5, 1, 2])}), "sequence_lens"),
        (fed_weights(make_node("Relu", ["X"], ["W"])), "W is not constant.*'X'"),
        (fed_weights(make_node("RandomNormal", [], ["W"], shape=[1, 16, 2])), "W is not constant"),
        (fed_weights(make_node("Mystery", ["R"], ["W"])), "Mystery"),
        (model_of([make_node("DynamicQuantizeLSTM", "X", "Y", domain="ms")], {}), "DynamicQuant"),
        (model_of([make_node("Relu", "X", "Y")], {}), "no LSTM, GRU or RNN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(model, message):
    with pytest.raises(ValueError, match=message):
        from_onnx(model)


@pytest.mark.parametrize("content", [b"", b"not a model\n", single().SerializeToString()[:300]])
def test_a_foreign_or_truncated_file_is_named(content, tmp_path):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=r"bad\.onnx"):
        from_onnx(tmp_path / "bad.onnx")
