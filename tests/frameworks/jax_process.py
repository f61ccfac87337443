"""One of two JAX processes: `MANIFEST ADDRESS RANK`. It prints what it saw."""

import functools
import json
import sys

import jax
import numpy as np
import pytest
from jax._src import xla_bridge
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tiercache
from tiercache_adapters.jax import Loader


def main(manifest, address, rank):
    # Gloo would listen at the host name's address, and JAX has no setting for that.
    library = xla_bridge._jax
    library.make_gloo_tcp_collectives = functools.partial(library.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    data, mesh = tiercache.dataset(manifest), Mesh(jax.devices(), ("data",))
    batches = list(Loader(data, 8, shuffle=True, device=NamedSharding(mesh, PartitionSpec("data"))))
    add = jax.jit(lambda tokens, valid: (tokens.sum(1) * valid).sum())
    flags = [np.concatenate([shard.data for shard in batch["__valid__"].addressable_shards]) for batch in batches]
    result = {
        "shapes": [batch["tokens"].shape for batch in batches],
        "total": sum(int(add(batch["tokens"], batch["__valid__"])) for batch in batches),
        "indices": [int(i) for batch, valid in zip(batches, flags, strict=True) for i in batch["__index__"][valid]],
    }
    with pytest.raises(tiercache.DatasetError) as mismatch:
        Loader(data, 8, shuffle=True, seed=rank)
    with pytest.raises(tiercache.ConfigError) as replicated:
        next(iter(Loader(data, 8, device=NamedSharding(mesh, PartitionSpec()))))
    print(json.dumps(result | {"mismatch": str(mismatch.value), "replicated": str(replicated.value)}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
