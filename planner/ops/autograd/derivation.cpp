#include "planner/ops/autograd/derivation.h"

#include <algorithm>

namespace dtplan {
namespace {

Var reduced_like(Var gradient, Var input) {
  const int added = gradient.rank() - input.rank();
  Shape dims;
  for (int dim = 0; dim < gradient.rank(); ++dim) {
    if (dim < added || input.size(dim - added) != gradient.size(dim)) dims.push_back(dim);
  }
  if (!dims.empty()) gradient = gradient.sum(dims, count(dims) > added).view(input.shape());
  return gradient.to(input.dtype());
}

}  // namespace

Derivation::Derivation(const Signature& signature, const Node& node, std::vector<TensorId> gradients,
                       std::vector<int> wanted)
    : node_(node),
      options_(signature, node.operation->arguments, {}),
      gradients_(std::move(gradients)),
      wanted_(std::move(wanted)) {}

int Derivation::slot_of(std::string_view name) const {
  const Slot* slot = options_.attribute(name).as<Slot>();
  return slot == nullptr ? kNone : slot->index;
}

Var Derivation::operator[](std::string_view name) {
  return {this, slot_of(name) == kNone ? kNone : node_.inputs[slot_of(name)]};
}

std::vector<Var> Derivation::list(std::string_view name) {
  std::vector<Var> tensors;
  Attribute items = options_.attribute(name);
  for_each_slot(items, [&](int slot) { tensors.push_back({this, node_.inputs[slot]}); });
  return tensors;
}

Arg Derivation::argument(std::string_view name, const std::string& as) {
  Arg copy(as, options_.attribute(name));
  for_each_slot(copy.value, [&](int& slot) { slot = node_.inputs[slot]; });
  return copy;
}

Args Derivation::with(std::initializer_list<const char*> names, Args others) {
  for (const char* name : names) others.push_back(argument(name, name));
  return others;
}

bool Derivation::wants(std::string_view name) const { return std::ranges::count(wanted_, slot_of(name)) > 0; }

void Derivation::give_slot(int slot, const std::function<Var()>& formula) {
  if (std::erase(wanted_, slot) == 0) return;
  subject_ = node_.inputs[slot];
  accumulate(subject_, reduced_like(formula(), {this, subject_}).id);
  subject_ = kNone;
}

void Derivation::give(std::string_view name, const std::function<Var()>& formula) {
  give_slot(slot_of(name), formula);
}

void Derivation::give_each(std::string_view name, const std::function<Var(int)>& formula) {
  Attribute items = options_.attribute(name);
  int index = 0;
  for_each_slot(items, [&](int slot) {
    give_slot(slot, [&] { return formula(index); });
    ++index;
  });
}

void Derivation::give_all(std::initializer_list<const char*> names, const std::string& op,
                          const Args& arguments) {
  if (std::ranges::none_of(names, [&](const char* name) { return wants(name); })) return;
  const std::vector<Var> gradients = call(op, arguments, static_cast<int>(names.size()));
  for (size_t index = 0; index < names.size(); ++index)
    give(names.begin()[index], [&] { return gradients[index]; });
}

}  // namespace dtplan
