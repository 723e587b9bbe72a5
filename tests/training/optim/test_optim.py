import copy
import functools
import math
import pickle

import numpy as np
import pytest

from nnrnn import Linear, Module, Parameter, Stack, compiler
from nnrnn.training import clip_grad_norm, mse_loss, optim, schedules

CONFIGURATIONS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.5}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "eps": 0.1, "momentum": 0.5, "weight_decay": 0.1}),
]
each_optimizer = pytest.mark.parametrize(("name", "options"), CONFIGURATIONS)


def with_gradient(*values, dtype=np.float32):
    parameter = Parameter(np.ones(len(values)), dtype=dtype)
    parameter.grad = np.array(values, dtype)
    return parameter


def descend(model, optimizer, steps, zero_grad=True):
    x = np.linspace(-1, 1, 8).reshape(4, 2)
    for _ in range(steps):
        if zero_grad:
            optimizer.zero_grad()
        mse_loss(model(x), x**2).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.slow
@each_optimizer
@pytest.mark.parametrize("dtype", [float, complex])
def test_updates_match_pytorch_when_gradients_come_and_go(name, options, dtype, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr("nnrnn.training.optim.optimizer.CHUNK", 7)
    rng = np.random.default_rng(0)

    def draw(shape):
        return rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype is complex else 0)

    ours = [Parameter(draw(shape), dtype=dtype) for shape in [(3, 4), (), (5,)]]
    theirs = [torch.tensor(p.data, requires_grad=True) for p in ours]
    optimizers = (
        getattr(optim, name)(ours, **options),
        getattr(torch.optim, name)(theirs, **options),
    )
    for step in range(70):
        for index, (p, q) in enumerate(zip(ours, theirs, strict=True)):
            p.grad = None if index and step % 9 == index else draw(p.shape)
            q.grad = None if p.grad is None else torch.tensor(p.grad)
        for optimizer in optimizers:
            optimizer.step()
    for p, q in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(p.data, q.detach().numpy(), rtol=1e-11)


@each_optimizer
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_native_updates_have_the_same_bits_as_numpys(name, options, dtype, monkeypatch):
    results, calls, run_fused = [], [], compiler.run_fused
    monkeypatch.setattr(compiler, "run_fused", lambda *args: calls.append(run_fused(*args)))
    for compiled in (True, False):  # compiling one model must not switch the next optimiser
        rng = np.random.default_rng(0)
        shapes = [(301, 167), (), (0, 2), (5, 3)]
        parameters = [Parameter(rng.normal(size=shape), dtype=dtype) for shape in shapes]
        optimizer = getattr(optim, name)(parameters, **options)
        model = Module()
        model.weights = parameters
        if compiled:
            model.compile()
        for step in range(4):
            grads = [rng.normal(size=shape[::-1]).astype(dtype).T for shape in shapes]
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter.grad = grad.copy("K" if step else "C")
            if step == 3:  # not contiguous, so left to NumPy
                parameters[3].data = np.asfortranarray(parameters[3].data)
            optimizer.lr *= 0.9
            optimizer.step()
            assert all(map(np.array_equal, grads, (p.grad for p in parameters)))
        slots = [slot for state in optimizer.state for slot in state.values()]
        results.append([array.tobytes() for array in (*(p.data for p in parameters), *slots)])
    assert len(calls) == 3
    assert results[0] == results[1]


def test_a_copy_of_a_compiled_model_is_still_updated_natively(monkeypatch):
    calls, model = [], copy.deepcopy(Linear(200, 200).compile())
    monkeypatch.setattr(compiler, "run_fused", lambda *args: calls.append(args))
    optimizer = optim.SGD(model.parameters(), 1)
    for compiled in (True, False):
        model.weight.sum().backward()
        optimizer.step()
        assert (len(calls), model.weight.compiled) == (1, compiled)
        model.compile(False)


def test_a_square_that_overflows_leaves_the_weights_finite():
    parameter = with_gradient(1e25, 1)
    optimizer = optim.Adam([parameter])
    with np.errstate(over="ignore"):
        optimizer.step()
        parameter.grad = np.ones(2, np.float32)
        optimizer.step()
    assert np.isfinite(parameter.data).all()


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("SGD", {"momentum": 0.5}, 1 - 0.1 * 2 - 0.1 * (1 - 4)),
        ("SGD", {"weight_decay": 1}, 0.7 - 0.1 * (0.7 - 4)),
        ("Adam", {"betas": (0.5, 0.5)}, 0.9 + 0.1 * 2 / math.sqrt(12)),
        ("AdamW", {"betas": (0.5, 0.5), "weight_decay": 1}, 0.8 * 0.9 + 0.1 * 2 / math.sqrt(12)),
        ("RMSprop", {"alpha": 0.75}, 0.8 + 0.1 * 4 / math.sqrt(4.75)),
    ],
)
def test_two_steps_worked_out_by_hand(name, options, expected):
    p = with_gradient(2)
    data, optimizer = p.data, getattr(optim, name)([p], 0.1, **options)
    optimizer.step()
    assert p.grad == 2
    p.grad = np.full_like(p.data, -4)
    optimizer.step()
    assert p.data is data
    assert p.item() == pytest.approx(expected)


def test_an_argument_by_position_means_what_it_does_in_pytorch():
    optimizer = optim.RMSprop([with_gradient(1)], 0.1, 0.9, 1e-8, 0.25, 0.5)
    assert (optimizer.weight_decay, optimizer.momentum) == (0.25, 0.5)
    with pytest.raises(TypeError):
        optim.SGD([with_gradient(1)], 0.1, 0.9, 0.5)  # PyTorch's dampening


def test_frozen_parameters_are_skipped_and_tied_ones_updated_once():
    tied, frozen = with_gradient(1), with_gradient(1)
    frozen.requires_grad = False
    optim.SGD(iter([tied, frozen, tied]), 0.25, weight_decay=1).step()
    assert (tied.item(), frozen.item()) == (0.5, 1)


def test_a_forgotten_zero_grad_changes_nothing():
    model = Linear(2, 2)
    twin = copy.deepcopy(model)
    np.testing.assert_equal(
        descend(model, optim.Adam(model.parameters()), 3),
        descend(twin, optim.Adam(twin.parameters()), 3, zero_grad=False),
    )


def test_a_gradient_left_from_an_earlier_step_is_not_applied_again():
    reached, left = Parameter([1.0]), Parameter([1.0])
    optimizer = optim.SGD([reached, left], 1)
    (reached + 8 * left).backward()
    optimizer.step()
    with pytest.raises(ValueError, match="read-only"):
        left.grad[...] = 8  # it would be taken as left over
    reached.backward()
    assert clip_grad_norm([reached, left], 5) == 1
    optimizer.step()
    assert (reached.item(), left.item()) == (-1, -7)


def test_an_optimiser_that_the_last_backward_did_not_reach_has_no_gradient():
    first, second = Parameter([1.0]), Parameter([1.0])
    optimizer = optim.SGD([first], 1)
    first.backward()
    optimizer.step()
    second.backward()
    with pytest.raises(RuntimeError, match="no parameter with a gradient"):
        optimizer.step()
    assert first.item() == 0


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("limit", [math.inf, math.sqrt(0.5)])
def test_two_optimisers_both_apply_a_gradient_that_they_share(by_hand, limit):
    shared, other = Parameter([1.0]), Parameter([1.0])
    first, second = optim.SGD([shared], 0.1), optim.SGD([shared, other], 0.01)
    for _ in range(2):
        for parameter in (shared, other):
            if by_hand:
                parameter.grad = np.ones(1, np.float32)
            else:
                parameter.backward()
        first.step()
        clip_grad_norm([shared, other], limit)
        second.step()
    assert shared.item() == pytest.approx(0.78 if limit == math.inf else 0.79)


def test_a_gradient_set_by_hand_beside_a_backpropagated_one_is_applied():
    weight, other, values = Parameter([1.0]), Parameter([1.0]), np.ones(1, np.float32)
    optimizer = optim.SGD([weight, other], 0.1)
    for _ in range(3):
        weight.grad = values
        other.backward()
        optimizer.step()
    with pytest.raises(ValueError, match="read-only"):
        weight.grad[...] = 1  # it would be taken as left over
    assert (weight.item(), other.item()) == pytest.approx((0.7, 0.7))


def rule(update, **more):
    return type("Own", (optim.Optimizer,), {"update": update, **more})


def test_a_users_update_may_return_its_step():
    parameter = with_gradient(2, 4)
    rule(lambda self, grad, step: self.lr * grad)([parameter], 0.25).step()
    assert parameter.data.tolist() == [0.5, 0]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (rule(lambda self, grad, step: None), "left grad as it was"),
        (rule(lambda self, grad, step: (grad, grad)), "amount to subtract"),
        (rule(lambda self, grad, step: grad, decay=lambda self, w, g: g + w), "in place"),
    ],
)
def test_a_users_rule_whose_result_would_be_lost_is_refused(kind, message):
    parameter = with_gradient(2)
    with pytest.raises(TypeError, match=message):
        kind([parameter], 0.25, weight_decay=0.1).step()
    assert parameter.item() == 1


@pytest.mark.slow
@each_optimizer
def test_groups_and_their_schedule_match_pytorch(name, options):
    torch = pytest.importorskip("torch")
    rng, schedule = np.random.default_rng(0), schedules.exponential(0.8)
    ours = [Parameter(rng.normal(size=3), dtype=float) for _ in range(4)]
    theirs = [torch.tensor(p.data, requires_grad=True) for p in ours]
    own = {"betas": (0.3, 0.6)} if "Adam" in name else {"momentum": 0.3}

    def groups(p):
        return [{"params": p[:2], "lr": 0.5, **own}, {"params": p[2]}, {"params": p[3:], "lr": 0}]

    optimizer = getattr(optim, name)(groups(ours), **options)
    peer = getattr(torch.optim, name)(groups(theirs), **options)
    scheduler = torch.optim.lr_scheduler.LambdaLR(peer, schedule)
    for step in range(6):
        for p, q in zip(ours, theirs, strict=True):
            p.grad = rng.normal(size=3)
            q.grad = torch.tensor(p.grad)
        optimizer.scaled_step(schedule(step))
        peer.step()
        scheduler.step()
    np.testing.assert_allclose([p.data for p in ours], torch.stack(theirs).detach(), rtol=1e-11)
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_clipping_takes_a_complex_gradient_as_pairs_of_reals():
    a, b = with_gradient(3j, dtype=np.complex64), with_gradient(4)
    assert clip_grad_norm([a, b], 1) == 5
    np.testing.assert_allclose([*a.grad, *b.grad], [0.6j, 0.8])


@each_optimizer
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_carries_on_exactly_as_the_original(name, options, clone):
    model = Linear(2, 2)
    pair = model, getattr(optim, name)(model.parameters(), **options)
    descend(*pair, 3)
    twin = clone(pair)
    np.testing.assert_equal(descend(*twin, 3), descend(*pair, 3))
    np.testing.assert_equal(twin[1].state_dict(), pair[1].state_dict())


def test_averages_follow_a_change_of_dtype():
    model = Linear(2, 2)
    optimizer = optim.Adam(model.parameters())
    descend(model, optimizer, 1)
    descend(model.astype(np.float64), optimizer, 1)
    assert optimizer.state[0]["mean"].dtype == np.float64


def test_averages_do_not_stick_in_the_subnormal_range():
    p = with_gradient(1, 1)
    optimizer = optim.Adam([p])
    for _ in range(1100):
        optimizer.step()
        p.grad = np.float32([0, 1])
    assert optimizer.state[0]["mean"].tolist() == [0, pytest.approx(1)]


def test_the_state_of_other_parameters_is_refused():
    source = optim.Adam([with_gradient(1, 2)], lr=5)
    source.step()
    for parameters in ([with_gradient(1)], [with_gradient(1, 2), with_gradient(1)]):
        optimizer = optim.Adam(parameters, lr=1)
        with pytest.raises(ValueError, match="state"):
            optimizer.load_state_dict(source.state_dict())
        assert optimizer.lr == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: optim.SGD(p, -1), "lr"),
        (lambda p: optim.SGD(p, math.nan), "lr"),
        (lambda p: optim.SGD(p, "1e-3"), "lr"),
        (lambda p: optim.SGD(p, 1, momentum=1), "momentum"),
        (lambda p: optim.Adam(p, betas=(0.9, 1)), "betas"),
        (lambda p: optim.Adam([]), "empty"),
        (lambda p: optim.Adam([{"params": p, "rate": 1}]), "'rate', but the settings of Adam"),
        (lambda p: optim.Adam([{"params": p, "lr": -1}]), "lr"),
        (lambda p: optim.Adam([{"params": p}, {"params": p[:1]}]), "in two groups"),
        (lambda p: optim.Adam([{"params": p[:1]}, p[1]]), "must be a dict"),
        (lambda p: optim.Adam(Stack(Linear(1, 1))), r"model.parameters\(\)"),
        (lambda p: optim.Adam(Linear(1, 1).parameters), r"model.parameters\(\)"),
        (lambda p: optim.Adam([p[0] * 2]), "leaf"),
        (lambda p: optim.Adam(p).step(), r"loss.backward\(\)"),
        (lambda p: clip_grad_norm(p, -1), "max_norm"),
        (lambda p: schedules.cosine(2, warmup=2), "longer than warmup"),
        (lambda p: schedules.step(0), "every"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call(Linear(1, 1).parameters())


@pytest.mark.parametrize(
    ("scale", "dtype", "limit"),
    [(1, np.float32, 1), (1e25, np.float32, 1), (8e37, np.float32, 1e-9), (1e300, float, 1)],
)
def test_clipping_keeps_the_direction_of_huge_gradients(scale, dtype, limit):
    a, b = with_gradient(3 * scale, 0, dtype=dtype), with_gradient(-4 * scale, dtype=dtype)
    assert clip_grad_norm([a, b, a, with_gradient(0)], limit) == pytest.approx(5 * scale)
    np.testing.assert_allclose([*a.grad, *b.grad], np.array([0.6, 0, -0.8]) * limit, rtol=1e-6)
    assert a.grad.dtype == dtype


@pytest.mark.parametrize("scale", [0, 1e-30, 0.1])
def test_clipping_measures_small_gradients_and_leaves_them(scale):
    p = with_gradient(3 * scale, 4 * scale)
    assert clip_grad_norm(p, 1) == pytest.approx(5 * scale, rel=1e-6, abs=0)
    assert p.grad[0] == np.float32(3 * scale)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_clipping_refuses_a_gradient_that_is_not_finite(bad):
    good = with_gradient(5)
    with pytest.raises(FloatingPointError):
        clip_grad_norm([good, with_gradient(1, bad)], 1)
    assert good.grad == 5


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (schedules.cosine(5, warmup=2), [0, 0.5, 1, 0.75, 0.25, 0, 0]),
        (schedules.cosine(3, floor=0.2), [1, 0.8, 0.4, 0.2, 0.2, 0.2, 0.2]),
        (schedules.step(3), [1, 1, 1, 0.1, 0.1, 0.1, 0.01]),
        (schedules.exponential(0.5), [1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32, 1 / 64]),
    ],
)
def test_schedules_give_their_factors_and_pickle(schedule, factors):
    assert list(map(pickle.loads(pickle.dumps(schedule)), range(7))) == pytest.approx(factors)


def test_an_update_that_is_lost_is_noticed_after_a_first_gradient_of_zero():
    class Lost(optim.Optimizer):
        def update(self, grad, step):
            grad = grad * self.lr

    parameter = with_gradient(0)
    optimizer = Lost([parameter], 0.1)
    optimizer.step()
    parameter.grad = np.ones_like(parameter.data)
    with pytest.raises(TypeError, match="returned nothing"):
        optimizer.step()


@pytest.mark.parametrize(
    ("base", "name"), [(optim.Adam, "alpha"), (optim.Adam, "momentum"), (optim.SGD, "betas")]
)
def test_a_subclass_may_give_any_other_name_a_meaning_of_its_own(base, name):
    class Own(base):
        def __init__(self, parameters):
            setattr(self, name, 5.0)
            super().__init__(parameters, lr=0.5)

    parameter = with_gradient(1)
    optimizer = Own([{"params": [parameter], name: 7.0}])
    optimizer.step()
    assert (getattr(optimizer, name), parameter.item()) == pytest.approx((5, 0.5))


def test_an_update_is_the_users_whatever_names_it_carries():
    update = functools.wraps(optim.SGD.update)(lambda self, grad, step, velocity: grad / 4)
    parameter = with_gradient(1)
    type("Own", (optim.SGD,), {"update": update})([parameter], 0.1).step()
    assert parameter.item() == 0.75
