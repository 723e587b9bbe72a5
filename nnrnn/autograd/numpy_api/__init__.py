"""NumPy calls on tensors: how they are dispatched, and the calls composed of other calls."""
