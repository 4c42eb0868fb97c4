"""From a PyTorch model to a sharded one.

    model = dtplan.parallelize(model, device_mesh)

Or step by step, to look at the plan or to keep it:

    graph = dtplan.export(model, batch, train=True)
    plan = dtplan.plan(graph, device_mesh)
    model = dtplan.apply(model, plan, device_mesh)

All planning is done by the dtplan binary. `plan` needs no PyTorch.
"""

from dtplan.bridge import apply, full_state_dict, pad_across_ranks, parallelize
from dtplan.errors import Error, InputError, MachineError, Rejection
from dtplan.export import export
from dtplan.planning import Plan, plan

__all__ = [
    "Error",
    "InputError",
    "MachineError",
    "Plan",
    "Rejection",
    "apply",
    "export",
    "full_state_dict",
    "pad_across_ranks",
    "parallelize",
    "plan",
]
