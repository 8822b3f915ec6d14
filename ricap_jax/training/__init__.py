"""The trainer. `ricap_jax.training.loop.train` runs a config from start to finish."""
