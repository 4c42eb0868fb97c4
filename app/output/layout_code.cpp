#include "app/output/layout_code.h"

#include <algorithm>
#include <map>

#include "planner/base/log.h"
#include "planner/base/text.h"
#include "planner/explain/layer_names.h"
#include "planner/explain/layout_words.h"
#include "planner/explain/module_styles.h"
#include "planner/io/text/escapes.h"
#include "planner/step/passes/microbatches.h"

namespace dtplan::app {
namespace {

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

/// A dotted name, and some code or words about it.
using Entries = std::vector<std::pair<std::string, std::string>>;

std::string python_text(std::string_view text) {
  std::string literal = "\"";
  for (const unsigned char byte : text) {
    const bool is_plain = byte >= ' ' && byte != 0x7F && byte != '"' && byte != '\\';
    literal += is_plain ? std::string(1, static_cast<char>(byte)) : fmt::format("\\x{:02x}", byte);
  }
  return io::escape_invisible(literal + "\"");
}

std::string python_tuple(const std::vector<std::string>& items) {
  return "(" + join(items, ", ") + (items.size() == 1 ? ",)" : ")");
}

std::string python_dict(std::string_view name, const Entries& entries) {
  std::string text = fmt::format("{} = {{{}", name, entries.empty() ? "" : "\n");
  for (const auto& [key, code] : entries) text += fmt::format("    {}: {},\n", python_text(key), code);
  return text + "}\n";
}

/// One entry with a * for all the layers that agree. Entries with nothing to say are dropped.
Entries folded(const Entries& entries) {
  // A last * would also match what is between the modules of a Sequential.
  const auto pattern_of = [](const std::string& name) {
    return name.find('.') == std::string::npos || fold_layers(name).ends_with('*') ? name : fold_layers(name);
  };
  std::map<std::string, std::vector<std::string>> sayings;
  for (const auto& [name, code] : entries) sayings[pattern_of(name)].push_back(code);
  Entries result;
  for (const auto& [name, code] : entries) {
    const std::vector<std::string>& all = sayings[pattern_of(name)];
    const bool agree = all.size() > 1 && std::ranges::count(all, code) == count(all);
    const std::pair entry(agree ? pattern_of(name) : name, code);
    if (!code.empty() && (!agree || std::ranges::count(result, entry) == 0)) result.push_back(entry);
  }
  return result;
}

std::string comments(std::string_view heading, const Entries& entries, bool warns) {
  std::string text;
  for (const auto& [name, why] : folded(entries)) {
    text += fmt::format("#   {}: {}\n", io::printable(name), io::printable(why));
    if (warns) logging::warn("{}: {}: {}", heading, io::printable(name), io::printable(why));
  }
  return text.empty() ? "" : fmt::format("\n# {}:\n{}", heading, text);
}

std::string opening(const AxisRoles& roles, std::string_view imports) {
  const Mesh& mesh = roles.index().plan().mesh;
  // Python takes "coding: x" in the first two lines as an encoding declaration, so no name is in those.
  std::string text = "# The weights' layout in a plan by dtplan.\n#\n";
  for (const LayoutPhrase& phrase : layout_words(roles)) text += "# - " + io::printable(phrase.text) + "\n";
  std::vector<std::string> sizes;
  std::vector<std::string> names;
  for (const MeshAxis& axis : mesh.axes()) {
    sizes.push_back(std::to_string(axis.size));
    names.push_back(python_text(axis.name));
  }
  return text + fmt::format("{}\nMESH_SHAPE = {}\nMESH_AXES = {}\n", imports, python_tuple(sizes),
                            python_tuple(names));
}

/// A plan may take data whole and slice it, which is free, but XLA shards the compute as the data arrives. So
/// data is split along the axes that split the batch or the sequence, given by axis in `computed`.
std::optional<Placement> data_placement(const Plan& plan, int input, const std::vector<AxisRole>& computed) {
  const TensorType& type = plan.graph().tensors[plan.graph().inputs[input].tensor].type;
  std::vector<int> dims(computed.size(), kNone);
  Placement rest = plan.inputs[input];
  for (int axis = 0; axis < count(dims); ++axis) {
    if (type.rank() == 0 || type.shape[0] != batch_size(plan.graph())) continue;
    const int dim = input_dim(type, computed[axis]);
    if (dim == kNone ||
        !(rest[axis].is_replicate() || (rest[axis].is_shard() && rest[axis].sub_dim.dim == dim)))
      continue;
    dims[axis] = dim;
    rest[axis] = {};
  }
  std::optional<Placement> plain = as_plain(plan.inputs[input], type.shape, plan.mesh);
  if (!plain) plain = as_plain(rest, type.shape, plan.mesh);
  for (int axis = 0; plain && axis < count(dims); ++axis) {
    if (dims[axis] != kNone) (*plain)[axis] = AxisPlacement::sharded(SubDim::whole(type.shape, dims[axis]));
  }
  return plain;
}

/// For each input of `kind` that is used: what `spell` makes of its placement, if R and S(d) can say that.
template <class Spell>
Entries stored_as(const AxisRoles& roles, InputKind kind, Entries& refused, Spell&& spell) {
  const PlanIndex& index = roles.index();
  const Plan& plan = index.plan();
  std::vector<AxisRole> computed;
  for (int axis = 0; kind == InputKind::input && axis < plan.mesh.axis_count(); ++axis)
    computed.push_back(roles.of_compute(axis));
  Entries entries;
  for (int input = 0; input < count(plan.inputs); ++input) {
    const TensorId tensor = index.graph().inputs[input].tensor;
    if (index.graph().inputs[input].kind != kind || index.readers_of(tensor).empty()) continue;
    const Shape& shape = index.graph().tensors[tensor].type.shape;
    const std::optional<Placement> plain = kind == InputKind::input
                                               ? data_placement(plan, input, computed)
                                               : as_plain(plan.inputs[input], shape, plan.mesh);
    const auto is_simple = [](const AxisPlacement& entry) {
      return entry.is_shard() || entry.is_replicate();
    };
    if (plain && std::ranges::all_of(*plain, is_simple)) {
      entries.emplace_back(index.label(tensor), spell(tensor, *plain));
    } else {
      refused.emplace_back(index.label(tensor), "it is in " + to_string(plan.input_text(input)));
    }
  }
  return entries;
}

std::string style_code(const ModuleStyle& style) {
  if (style.kind == ModuleStyle::whole) return "";
  if (style.kind == ModuleStyle::colwise)
    return style.is_paired ? "ColwiseParallel()" : "ColwiseParallel(output_layouts=Replicate())";
  return style.is_paired ? "RowwiseParallel()" : "RowwiseParallel(input_layouts=Replicate())";
}

}  // namespace

std::string torch_tp_code(const AxisRoles& roles) {
  const PlanIndex& index = roles.index();
  const Mesh& mesh = index.plan().mesh;
  const ModuleStyles styles = module_styles(roles);
  Entries modules;
  Entries refused;
  Entries unpaired;
  Entries gathered;
  for (const ModuleStyle& style : styles.weights) {
    const TensorId weight = index.graph().inputs[style.input].tensor;
    const std::string& name = index.label(weight);
    if (name.ends_with(".weight") || index.module(weight).empty())
      modules.emplace_back(index.module(weight).empty() ? name : index.module(weight), style_code(style));
    std::string refusal = style.refusal;
    AxisSet storage_axes = 0;
    for (int axis = 0; axis < mesh.axis_count(); ++axis) {
      const AxisRole role = roles.of_input(style.input, axis);
      if (role == AxisRole::gathered) storage_axes |= axis_bit(axis);
      if (axis != styles.axis && is_model_parallel(role) && refusal.empty())
        refusal =
            fmt::format("the plan also splits its compute over {}, and parallelize_module takes one axis",
                        mesh.axes()[axis].name);
    }
    refused.emplace_back(name, refusal);
    unpaired.emplace_back(name, style.why_unpaired);
    gathered.emplace_back(name, storage_axes == 0 ? "" : "over " + join(mesh.names(storage_axes), ","));
  }
  const Entries placements =
      stored_as(roles, InputKind::parameter, refused, [](TensorId, const Placement& placement) {
        std::vector<std::string> items;
        for (const AxisPlacement& entry : placement)
          items.push_back(entry.is_shard() ? fmt::format("Shard({})", entry.sub_dim.dim) : "Replicate()");
        return python_tuple(items);
      });
  if (styles.axis == kNone) logging::warn("the plan splits no weight for compute, so TP_PLAN is empty");

  return opening(roles,
                 "from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor\n"
                 "from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, "
                 "parallelize_module\n") +
         "TP_AXIS = " +
         python_text(styles.axis == kNone ? mesh.axes().back().name : mesh.axes()[styles.axis].name) +
         "\n\n" + python_dict("TP_PLAN", folded(modules)) + comments("Left out of TP_PLAN", refused, true) +
         comments("Taking and giving whole tensors, which costs a gather", unpaired, false) +
         comments("Sharded only for storage, which is the job of fully_shard", gathered, false) +
         "\n# How the plan stores each parameter. A * stands for every layer.\n" +
         python_dict("PLACEMENTS", folded(placements)) + std::string(kTorchTpFunctions);
}

std::string jax_code(const AxisRoles& roles) {
  const PlanIndex& index = roles.index();
  const Mesh& mesh = index.plan().mesh;
  Entries refused;
  Entries uneven;
  const auto spec = [&](TensorId tensor, const Placement& placement) {
    const Shape& shape = index.graph().tensors[tensor].type.shape;
    std::vector<std::string> dims;
    for (int dim = 0; dim < count(shape); ++dim) {
      std::vector<std::string> names;
      int ranks = 1;
      for (int axis = 0; axis < mesh.axis_count(); ++axis) {
        if (!placement[axis].is_shard() || placement[axis].sub_dim.dim != dim) continue;
        names.push_back(python_text(mesh.axes()[axis].name));
        ranks *= mesh.size(axis);
      }
      if (shape[dim] % ranks != 0)
        uneven.emplace_back(index.label(tensor),
                            fmt::format("dim {} has {} elements, for {} ranks", dim, shape[dim], ranks));
      dims.push_back(names.empty() ? "None" : names.size() == 1 ? names[0] : python_tuple(names));
    }
    return "P(" + join(dims, ", ") + ")";
  };
  const Entries parameters = stored_as(roles, InputKind::parameter, refused, spec);
  const Entries inputs = stored_as(roles, InputKind::input, refused, spec);
  return opening(roles,
                 "import jax\nimport numpy as np\nfrom jax.sharding import Mesh\nfrom jax.sharding import "
                 "PartitionSpec as P\n") +
         "\n# Dims are in the graph's order, so a PyTorch Linear's weight is [out, in]. A * stands for every "
         "layer.\n" +
         python_dict("PARAMETER_SPECS", folded(parameters)) + python_dict("INPUT_SPECS", folded(inputs)) +
         comments("Left out, since no PartitionSpec says it", refused, true) +
         comments("To be padded, since JAX needs even shards", uneven, true) +
         "\n\ndef make_mesh():\n"
         "    devices = jax.devices()[: np.prod(MESH_SHAPE)]\n"
         "    return Mesh(np.array(devices).reshape(MESH_SHAPE), MESH_AXES)\n";
}

}  // namespace dtplan::app
