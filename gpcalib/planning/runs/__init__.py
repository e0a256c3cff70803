"""Planning the simulator's own runs: the first ones, further ones, and the loop that makes them."""
