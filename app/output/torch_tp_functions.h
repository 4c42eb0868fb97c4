#pragma once

#include <string_view>

namespace dtplan::io {

/// The part of `emit --to torch-tp` that is the same for every plan.
constexpr std::string_view kTorchTpFunctions = R"python(

def parallelize(model, mesh):
    """`mesh` is init_device_mesh(device, MESH_SHAPE, mesh_dim_names=MESH_AXES).

    Unless TP_PLAN is empty, every parameter becomes a DTensor, since foreach and fused optimizers take no mix.
    """
    from torch import nn

    if not TP_PLAN:
        return model
    never_called = {one.out_proj for one in model.modules() if isinstance(one, nn.MultiheadAttention)}
    keys = {}
    for name, module in model.named_modules():
        pattern = ".".join("*" if part.isdigit() else part for part in name.split("."))
        if (name in TP_PLAN or pattern in TP_PLAN) and "weight" in module._parameters:
            keys[name] = name if name in TP_PLAN else pattern
    if missing := sorted(TP_PLAN.keys() - keys.values()):
        raise ValueError(f"the model has no weight in {missing[0]}; pass the module that was exported")
    for name, key in keys.items():
        module, style = model.get_submodule(name), TP_PLAN[key]
        # A module that takes and gives whole tensors may as well stay whole, if its forward is its own.
        is_standard = type(module).forward in (nn.Linear.forward, nn.Embedding.forward)
        if style.input_layouts == style.output_layouts and (module in never_called or not is_standard):
            continue
        if not isinstance(module, (nn.Linear, nn.Embedding)):
            raise TypeError(f"{name} is a {type(module).__name__}; make it an nn.Linear, or plan it whole")
        parallelize_module(module, mesh[TP_AXIS], style)

    replicas = {}
    for module in model.modules():
        own = module.named_parameters(recurse=False, remove_duplicate=False)
        module._replicated = [name for name, one in own if not isinstance(one, DTensor)]
        for name in module._replicated:
            whole = getattr(module, name)
            if whole not in replicas:
                replica = distribute_tensor(whole.detach(), mesh[TP_AXIS], [Replicate()])
                replicas[whole] = nn.Parameter(replica, whole.requires_grad)
            setattr(module, name, replicas[whole])
    for module in model.modules():
        if any(inner._replicated for inner in module.modules()):
            module.register_forward_pre_hook(_lend_local_tensors)
            module.register_forward_hook(_take_local_tensors_back, always_call=True)
    return model


def _lend_local_tensors(module, _args):
    """While a module runs, its code finds plain tensors under the names of the replicated parameters in it."""
    module._lent = []
    for owner in module.modules():
        for name in getattr(owner, "_replicated", ()):
            if name not in vars(owner):
                module._lent.append((owner, name))
            vars(owner)[name] = owner._parameters[name].to_local()


def _take_local_tensors_back(module, _args, _output):
    for owner, name in vars(module).pop("_lent", ()):
        vars(owner).pop(name, None)
)python";

}  // namespace dtplan::io
