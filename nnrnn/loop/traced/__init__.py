"""What is learnt by running a step on tracers: whether it keeps the rules, and its native loops."""
