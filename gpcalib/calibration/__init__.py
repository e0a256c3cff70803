"""After the experiment: the Pyro program, the methods, the posterior and its predictions."""
