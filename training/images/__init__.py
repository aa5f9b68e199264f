"""The recipe of the bundled image models: simulated scenes and noise, and the training loop."""
