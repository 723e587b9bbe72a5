import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

from nnrnn import Dropout, Linear, Module, Parameter


class Tree(Module):
    def __init__(self):
        self.scale = Parameter([2.0])
        self.blocks = [Linear(2, 2), (Dropout(0.5), Linear(2, 2, bias=False))]
        self.heads = {"tied": Linear(2, 2, bias=False)}
        self.heads["tied"].weight = self.blocks[0].weight
        self.blocks[0].owner = self

    def forward(self, x):
        return self.scale * self.heads["tied"](self.blocks[1][1](self.blocks[0](x)))


NAMES = ["scale", "blocks.0.weight", "blocks.0.bias", "blocks.1.1.weight"]


def test_parameters_are_found_once_through_lists_tuples_dicts_and_cycles():
    assert [name for name, _ in Tree().named_parameters()] == NAMES
    assert list(Tree().state_dict()) == [*NAMES, "heads.tied.weight"]


def test_train_eval_and_astype_reach_every_module_and_return_it():
    tree = Tree()
    assert tree.eval().astype("float64") is tree
    assert not tree.blocks[1][0].training
    assert {p.dtype for p in tree.parameters()} == {tree.dtype} == {np.dtype(np.float64)}
    assert tree.train().blocks[1][0].training


def test_a_tied_parameter_gets_the_sum_of_its_gradients():
    tied = Tree()
    loose = copy.deepcopy(tied)
    loose.heads["tied"].weight = Parameter(tied.blocks[0].weight)
    for tree in (tied, loose):
        tree([1.0, 2.0]).sum().backward()
    total = loose.blocks[0].weight.grad + loose.heads["tied"].weight.grad
    assert_array_equal(tied.blocks[0].weight.grad, total)


def test_a_frozen_module_gets_no_gradient_but_passes_it_on():
    tree = Tree()
    middle = tree.blocks[1][1].freeze()
    tree([1.0, 2.0]).sum().backward()
    assert middle.weight.grad is None and tree.blocks[0].bias.grad.all()
    tree.zero_grad()
    assert all(p.grad is None for p in tree.parameters())
    tree.freeze(False)([1.0, 2.0]).sum().backward()
    assert middle.weight.grad.all()


def test_a_parameter_is_not_lost_by_assigning_values_to_it():
    layer = Linear(2, 2)
    for values in (np.eye(2), layer.weight - 1):
        with pytest.raises(TypeError, match=r"weight\.data\[\.\.\.\] = values"):
            layer.weight = values
    assert len(layer.parameters()) == 2


def test_a_state_dict_is_a_copy_and_loads_in_place():
    source, target = Tree(), Tree()
    arrays, weight = source.state_dict(), target.blocks[0].weight
    target.load_state_dict({name: arrays[name].astype(">f8") for name in NAMES})
    arrays["scale"][...] = 7
    assert_equal(target.state_dict(), source.state_dict())
    assert target.heads["tied"].weight is weight and weight.dtype == np.float32


def test_two_parameters_can_be_swapped_by_loading():
    pair = Module()
    pair.a, pair.b = Parameter([1]), Parameter([2])
    pair.load_state_dict({"a": pair.b, "b": pair.a.data})
    assert (pair.a.item(), pair.b.item()) == (2, 1)


def test_an_npz_file_loads(tmp_path):
    source, target = Tree(), Tree()
    np.savez(tmp_path / "tree.npz", **source.state_dict())
    with np.load(tmp_path / "tree.npz") as arrays:
        target.load_state_dict(arrays)
    assert_equal(target.state_dict(), source.state_dict())


@pytest.mark.slow
def test_a_safetensors_file_loads(tmp_path):
    safetensors = pytest.importorskip("safetensors")
    source, target, path = Tree(), Tree(), tmp_path / "tree.safetensors"
    pytest.importorskip("safetensors.numpy").save_file(source.state_dict(), path)
    with safetensors.safe_open(path, "np") as arrays:
        target.load_state_dict(arrays)
    assert_equal(target.state_dict(), source.state_dict())


def test_loading_lists_every_mismatch_and_changes_nothing():
    tree = Tree()
    before = tree.state_dict()
    arrays = {
        "blocks.0.weight": np.zeros((2, 2)),
        "heads.tied.weight": np.ones((2, 2)),
        "blocks.0.bias": np.zeros(1),
        "scale": np.array([1j]),
        "extra": np.zeros(1),
    }
    with pytest.raises(ValueError, match="do not fit") as raised:
        tree.load_state_dict(arrays)
    assert str(raised.value).split("\n  ")[1:] == [
        "heads.tied.weight: is tied to blocks.0.weight, but their values differ",
        "blocks.0.bias: got shape (1,), expected (2,)",
        "scale: got dtype complex128, expected float32",
        "extra: the model has no such parameter",
        "blocks.1.1.weight: missing",
    ]
    assert_equal(tree.state_dict(), before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_ties_modes_and_frozen_parameters(clone):
    tree = Tree().eval()
    tree.scale.requires_grad = False
    same = clone(tree)
    assert_equal(same.state_dict(), tree.state_dict())
    assert same.heads["tied"].weight is same.blocks[0].weight is not tree.blocks[0].weight
    assert [p.requires_grad for p in same.parameters()] == [False, True, True, True]
    assert not same.blocks[1][0].training


def test_repr_shows_the_tree_with_settings_and_counts():
    outer = Module()
    outer.inner = Module()
    outer.inner.parts = [Linear(2, 3), Dropout(0.5)]
    assert repr(outer).splitlines() == [
        "Module()  [9 parameters]",
        "  inner: Module()  [9 parameters]",
        "    parts.0: Linear(input_size=2, output_size=3)  [9 parameters]",
        "    parts.1: Dropout(p=0.5)",
    ]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Module()(1), NotImplementedError, "must define forward"),
        (lambda: Tree().astype(np.float16), TypeError, "float32, float64"),
        (lambda: Tree().train("false"), TypeError, "True or False"),
        (lambda: Tree().compile("numpy"), TypeError, "True or False"),
        (lambda: Tree().load_state_dict("tree.npz"), TypeError, r"np\.load\(path\)"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_pytorchs_names_point_to_the_converter():
    with pytest.raises(ValueError, match="from_torch"):
        Linear(1, 1).load_state_dict({"weight_ih_l0": np.zeros((1, 1))})


def test_a_complex_parameter_keeps_its_value_at_either_precision():
    module = Module()
    module.pole, module.gain = Parameter([1 + 2j]), Parameter([3])
    assert (module.pole.dtype, module.dtype) == (np.complex64, np.float32)
    for real, complex_ in [(np.float64, np.complex128), (np.float32, np.complex64)]:
        module.astype(real)
        assert (module.pole.dtype, module.gain.dtype, module.dtype) == (complex_, real, real)
        assert module.pole.data == 1 + 2j
    with pytest.raises(TypeError, match="imaginary part"):
        Parameter([1 + 2j], dtype=np.float64)
