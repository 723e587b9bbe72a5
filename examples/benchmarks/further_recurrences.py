"""Ten further recurrences that a model wrote without sight of the compiler.

Three are single short series, and two have a loop inside the step.
"""

import numpy as np
from recurrences import Problem, sigmoid


def inner_scan(xp, step, xs, state, weights, context):
    """`nnrnn.scan`, or the same call of `jax.lax.scan`."""
    if xp is np:
        import nnrnn

        return nnrnn.scan(step, xs, state, weights=weights, context=context)
    import jax

    def body(state, x):
        return step(x, state, **weights, **context)[::-1]

    state, ys = jax.lax.scan(body, state, xs.swapaxes(0, 1))
    return ys.swapaxes(0, 1), state


def arrays(**values):
    return {name: np.array(value, float) for name, value in values.items()}


def climate(xp, detach, rng, batch=1, steps=270):
    """A climate emulator: emissions to warming, through four carbon pools and two heat boxes."""

    def step(x, state, share, lifetime, uptake_feedback, heat_feedback, doubling, response, lag):
        (emission, other), (pools, boxes, emitted) = x, state
        absorbed = emitted - pools.sum(axis=1)
        stretch = 0.12 * xp.exp(uptake_feedback * absorbed + heat_feedback * boxes.sum(axis=1))
        rate = 1 / (stretch[:, None] * lifetime)
        pools = pools * xp.exp(-rate) - emission[:, None] * share * xp.expm1(-rate) / rate
        forcing = doubling * xp.log2(1 + pools.sum(axis=1) / 590) + other
        boxes = boxes + (response * forcing[:, None] - boxes) * (1 - xp.exp(-1 / lag))
        return boxes.sum(axis=1), (pools, boxes, emitted + emission)

    emission = 11 * np.exp(np.linspace(-5, 0, steps)) * rng.lognormal(0, 0.05, (batch, steps))
    weights = arrays(
        share=[0.22, 0.22, 0.28, 0.28],
        lifetime=[1e6, 394, 36.5, 4.3],
        uptake_feedback=0.0017,
        heat_feedback=0.37,
        doubling=3.7,
        response=[0.33, 0.41],
        lag=[239, 4.1],
    )
    state = np.zeros((batch, 4)), np.zeros((batch, 2)), np.zeros(batch)
    return Problem(
        step, (emission, rng.normal(0, 0.3, (batch, steps))), state, weights, dtype=np.float64
    )


def fishery(xp, detach, rng, batch=1, steps=60):
    """A Pella-Tomlinson stock assessment: yearly biomass under catches, against a survey."""

    def step(x, biomass, growth, capacity, shape, catchability):
        catch, log_index = x
        residual = (log_index - xp.log(catchability * biomass)) / 0.25
        surplus = growth / shape * biomass * (1 - (biomass / capacity) ** shape)
        return residual, xp.maximum(biomass + surplus - catch, 0.01 * capacity)

    effort = np.sin(np.linspace(0.1, 2.8, steps))
    xs = (
        75 * effort * rng.lognormal(0, 0.15, (batch, steps)),
        rng.normal(-0.35 * effort, 0.2, (batch, steps)),
    )
    weights = arrays(growth=0.35, capacity=1000, shape=0.8, catchability=1e-3)
    return Problem(step, xs, np.full(batch, 950.0), weights, dtype=np.float64)


def glucose(xp, detach, rng, batch=1, steps=288):
    """Bergman's minimal model with gut absorption: one patient's day of glucose readings."""

    def step(x, state, emptying, effectiveness, action_rate, sensitivity, basal, volume):
        (meal, insulin, reading), (stomach, gut, action, sugar) = x, state
        emptied, absorbed = 5 * emptying * stomach, 5 * emptying * gut
        sugar = sugar + 5 * (effectiveness * (basal - sugar) - action * sugar) + absorbed / volume
        action = action + 5 * action_rate * (sensitivity * insulin - action)
        return (sugar - reading) / 30, (
            stomach + meal - emptied,
            gut + emptied - absorbed,
            action,
            sugar,
        )

    meals = np.zeros((batch, steps))
    meals[:, [steps * 7 // 24, steps * 12 // 24, steps * 19 // 24]] = rng.uniform(
        4e4, 8e4, (batch, 3)
    )
    curve = np.arange(60) / 10 * np.exp(1 - np.arange(60) / 10)
    insulin = np.stack([np.convolve(row, curve)[:steps] for row in meals]) / 2000
    xs = meals, insulin, 100 + insulin + rng.normal(0, 10, (batch, steps))
    weights = arrays(
        emptying=0.025,
        effectiveness=0.02,
        action_rate=0.025,
        sensitivity=5e-4,
        basal=100,
        volume=130,
    )
    state = np.zeros(batch), np.zeros(batch), np.zeros(batch), np.full(batch, 100.0)
    return Problem(step, xs, state, weights, dtype=np.float64)


def battery(xp, detach, rng, batch=16, steps=1200):
    """A lithium cell's equivalent circuit: charge, two RC pairs, hysteresis and self-heating."""

    def step(current, state, ocv, resistance, lag, activation, switching, capacity, series):
        charge, drops, hysteresis, heat = state
        arrhenius = xp.exp(activation * (1 / (298 + heat) - 1 / 298))
        used = current / (3600 * capacity)
        charge = charge - used
        keep = xp.exp(-1 / lag)
        drops = keep * drops + (1 - keep) * resistance * (arrhenius * current)[:, None]
        memory = xp.exp(-switching * xp.abs(used))
        hysteresis = memory * hysteresis - (1 - memory) * xp.sign(current)
        lost = series * arrhenius * current + drops.sum(axis=1)
        rest = ocv[0] + charge * (ocv[1] + charge * (ocv[2] + charge * ocv[3]))
        heat = heat + (current * lost - 0.1 * heat) / 45
        return rest + 0.02 * hysteresis - lost, (charge, drops, hysteresis, heat)

    current = np.repeat(rng.normal(2, 3, (batch, steps // 10 + 1)), 10, axis=1)[:, :steps]
    weights = arrays(
        ocv=[3.2, 1.9, -2.6, 1.7],
        resistance=[0.01, 0.02],
        lag=[8, 120],
        activation=2500,
        switching=60,
    )
    context = {"capacity": rng.uniform(2.5, 3.2, batch), "series": rng.uniform(0.02, 0.04, batch)}
    state = np.full(batch, 0.9), np.zeros((batch, 2)), np.zeros(batch), np.zeros(batch)
    return Problem(step, current, state, weights, context)


def seismic(xp, detach, rng, batch=8, steps=500, cells=200):
    """Full-waveform inversion in one dimension: shots through a layered medium."""

    def step(pulse, state, speed, damping, source):
        now, before = state
        edge = xp.zeros_like(now[:, :1])
        padded = xp.concatenate([edge, now, edge], axis=1)
        curvature = padded[:, 2:] - 2 * now + padded[:, :-2]
        after = (
            2 * now - (1 - damping) * before + speed**2 * curvature + pulse[:, None] * source
        ) / (1 + damping)
        return after[:, 20:-20:10], (after, now)

    phase = (np.pi * (np.arange(steps) - 40) / rng.uniform(25, 35, (batch, 1))) ** 2
    grid = np.arange(cells)
    weights = {
        "speed": np.sort(rng.uniform(0.4, 0.8, 8))[grid * 8 // cells],
        "damping": 0.15 * np.maximum(1 - np.minimum(grid, grid[::-1]) / 20, 0) ** 2,
    }
    source = np.exp(-0.5 * (grid - np.linspace(30, cells - 30, batch)[:, None]) ** 2)
    state = tuple(np.zeros((2, batch, cells)))
    return Problem(step, 0.5 * (1 - 2 * phase) * np.exp(-phase), state, weights, {"source": source})


def traffic(xp, detach, rng, batch=128, steps=300):
    """The intelligent driver model behind a recorded leader, calibrated for each driver."""

    def step(leader, state, desired, headway, jam, push, brake):
        gap, speed = state
        wanted = jam + xp.maximum(
            speed * headway + speed * (speed - leader) / (2 * xp.sqrt(push * brake)), 0
        )
        acceleration = push * (1 - (speed / desired) ** 4 - (wanted / gap) ** 2)
        faster = xp.maximum(speed + 0.1 * xp.maximum(acceleration, -9), 0)
        gap = xp.maximum(gap + 0.1 * (leader - 0.5 * (speed + faster)), 0.1)
        return gap / 25, (gap, faster)

    leader = np.maximum(15 + np.cumsum(rng.normal(0, 0.15, (batch, steps)), axis=1), 0)
    ranges = {
        "desired": (25, 35),
        "headway": (1, 2),
        "jam": (1.5, 3),
        "push": (0.8, 2),
        "brake": (1.5, 3),
    }
    context = {name: rng.uniform(*bounds, batch) for name, bounds in ranges.items()}
    return Problem(
        step, leader, (rng.uniform(20, 40, batch), rng.uniform(13, 17, batch)), context=context
    )


def knowledge(xp, detach, rng, batch=128, steps=100, skills=20):
    """Bayesian knowledge tracing: pupils' mastery of each skill, from their answers."""

    def step(x, mastery, learn, forget, guess, slip, ability):
        asked, right = x
        known = (asked * mastery).sum(axis=1)
        lucky, careless = sigmoid(xp, asked @ guess + ability), sigmoid(xp, asked @ slip - ability)
        if_known = known * xp.where(right > 0.5, 1 - careless, careless)
        chance = if_known + (1 - known) * xp.where(right > 0.5, lucky, 1 - lucky)
        posterior = if_known / chance
        updated = posterior * (1 - sigmoid(xp, asked @ forget)) + (1 - posterior) * sigmoid(
            xp, asked @ learn
        )
        return -xp.log(chance), mastery + asked * (updated - known)[:, None]

    xs = (
        np.eye(skills)[rng.integers(0, skills, (batch, steps))],
        1.0 * (rng.random((batch, steps)) < 0.65),
    )
    means = {"learn": -1.5, "forget": -3.5, "guess": -1.2, "slip": -2}
    weights = {name: rng.normal(mean, 0.3, skills) for name, mean in means.items()}
    return Problem(
        step, xs, np.full((batch, skills), 0.3), weights, {"ability": rng.normal(0, 0.4, batch)}
    )


def mamba(xp, detach, rng, batch=4, steps=128, width=32, modes=16, rank=4):
    """A diagonal linear state whose step size and maps depend on the input."""

    def step(u, h, down, up, bias, log_decay, write, read, skip):
        delta = xp.log1p(xp.exp(u @ down @ up + bias))
        h = (
            xp.exp(-delta[:, :, None] * xp.exp(log_decay)) * h
            + (delta * u)[:, :, None] * (u @ write)[:, None, :]
        )
        return xp.einsum("bdn,bn->bd", h, u @ read) + skip * u, h

    shapes = {
        "down": (width, rank),
        "up": (rank, width),
        "write": (width, modes),
        "read": (width, modes),
    }
    weights = {name: rng.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()}
    weights["log_decay"] = np.log(np.tile(np.arange(1.0, modes + 1), (width, 1)))
    weights.update(bias=rng.uniform(-6, -2.5, width), skip=np.ones(width))
    xs = rng.normal(size=(batch, steps, width))
    return Problem(step, xs, np.zeros((batch, width, modes)), weights, train_xs=True)


def dosing(xp, detach, rng, batch=64, steps=28, substeps=24):
    """Pharmacokinetics: daily doses, with an inner loop over hours of infusion and clearance."""

    def hour(infusion, state, absorption, exchange, half, top_rate, volume):
        gut, central, tissue = state
        level = central / volume
        absorbed, moved = gut * (1 - xp.exp(-absorption)), exchange * (central - 0.5 * tissue)
        central = central + infusion + absorbed - moved - top_rate * level / (half + level)
        return central / volume, (gut - absorbed, central, tissue + moved)

    def step(x, state, absorption, exchange, half, induction, top_rate, volume):
        (dose, infusions), (gut, central, tissue, enzyme) = x, state
        levels, (gut, central, tissue) = inner_scan(
            xp,
            hour,
            infusions,
            (gut + dose, central, tissue),
            weights={"absorption": absorption, "exchange": exchange, "half": half},
            context={"top_rate": top_rate * enzyme, "volume": volume},
        )
        exposure = levels.mean(axis=1)
        enzyme = enzyme + 0.1 * (1 + induction * exposure / (1 + exposure) - enzyme)
        return levels[:, -1], (gut, central, tissue, enzyme)

    doses = 100.0 * (rng.random((batch, steps)) < 0.9)
    infusions = 10.0 * (rng.random((batch, steps, substeps)) < 0.05)
    weights = arrays(absorption=0.8, exchange=0.1, half=3, induction=0.5)
    context = {
        "top_rate": 11 * rng.lognormal(0, 0.2, batch),
        "volume": 40 * rng.lognormal(0, 0.2, batch),
    }
    state = np.zeros(batch), np.zeros(batch), np.zeros(batch), np.ones(batch)
    return Problem(step, (doses, infusions), state, weights, context)


def sparse_coding(xp, detach, rng, batch=16, steps=30, iterations=8, pixels=32, atoms=64):
    """Sparse recovery: an inner loop of ISTA on each frame, from the last frame's prediction."""

    def iterate(pace, code, dictionary, penalty, pull, frame, prior):
        slope = (code @ dictionary - frame) @ dictionary.T + pull * (code - prior)
        code = code - pace[:, None] * slope
        code = xp.sign(code) * xp.maximum(xp.abs(code) - pace[:, None] * penalty, 0)
        return code, code

    def step(frame, code, dictionary, transition, penalty, pull, paces):
        prior = code @ transition
        _, code = inner_scan(
            xp,
            iterate,
            xp.ones_like(frame[:, :1]) * paces,
            prior,
            weights={"dictionary": dictionary, "penalty": penalty, "pull": pull},
            context={"frame": frame, "prior": prior},
        )
        return code @ dictionary, code

    dictionary = rng.normal(0, pixels**-0.5, (atoms, pixels))
    weights = arrays(
        dictionary=dictionary,
        transition=0.8 * np.eye(atoms) + rng.normal(0, 0.01, (atoms, atoms)),
        penalty=np.full(atoms, 0.2),
        pull=0.1,
        paces=np.full(iterations, 1 / np.linalg.norm(dictionary, 2) ** 2),
    )
    frames = 0.8 * rng.normal(size=(batch, 1, pixels)) + 0.6 * rng.normal(
        size=(batch, steps, pixels)
    )
    return Problem(step, frames, np.zeros((batch, atoms)), weights)


PROBLEMS = [
    climate, fishery, glucose, battery, seismic, traffic, knowledge, mamba, dosing, sparse_coding,
]  # fmt: skip
