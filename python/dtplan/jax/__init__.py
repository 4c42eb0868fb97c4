"""From a JAX function to a sharded one.

    step = dtplan.jax.parallelize(train_step, mesh, donate_argnums=(0, 1))
    params, state, loss = step(params, state, batch)

Or only its graph, for the command line:

    dtplan.jax.export(train_step, params, state, batch, path="graph.json")
"""

from dtplan.jax.functions import Parallel, export, parallelize

__all__ = ["Parallel", "export", "parallelize"]
