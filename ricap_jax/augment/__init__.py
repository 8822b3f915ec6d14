"""The augmentation library: one file for each method. `ricap_jax` exports the public names."""
