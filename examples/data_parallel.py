"""A data-parallel `jit` step. RICAP mixes across devices, and the batch stays sharded.

To try it on a CPU, set `JAX_NUM_CPU_DEVICES=4`.
"""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from jax.sharding import PartitionSpec
from sklearn.datasets import load_digits

import ricap_jax as rj

MODEL = nn.Sequential(
    [lambda images: images.reshape(len(images), -1), nn.Dense(256), nn.relu, nn.Dense(10)]
)
OPTIMIZER = optax.adam(3e-3)


@jax.jit
def train_step(state: Any, key: jax.Array, images: jax.Array, labels: jax.Array) -> Any:
    images, targets = rj.ricap(key, images, labels, num_classes=10)

    def compute_loss(params: Any) -> jax.Array:
        return optax.softmax_cross_entropy(MODEL.apply(params, images), targets).mean()

    params, optimizer_state = state
    updates, optimizer_state = OPTIMIZER.update(jax.grad(compute_loss)(params), optimizer_state)
    return optax.apply_updates(params, updates), optimizer_state


def main() -> float:
    digits = load_digits()
    images, labels = digits.images[..., None].astype(np.float32) / 16, digits.target
    batch_size = 32 * jax.device_count()
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        params = MODEL.init(jax.random.key(0), images[:1])
        state = params, OPTIMIZER.init(params)
        for step, indices in enumerate(np.random.default_rng(0).choice(1500, (600, batch_size))):
            batch = jax.device_put((images[indices], labels[indices]), PartitionSpec("data"))
            state = jax.block_until_ready(train_step(state, jax.random.key(step), *batch))
        predictions = np.asarray(MODEL.apply(state[0], images[1500:])).argmax(axis=1)
        return float((predictions == labels[1500:]).mean())


if __name__ == "__main__":
    print(f"test accuracy {main():.1%}")
