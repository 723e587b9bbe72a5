"""What turns a user's function, arguments and modules into plain arrays for the numerics."""
