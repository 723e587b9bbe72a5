"""`fit` and `predict`: how a model, its data and a loss are brought together."""
