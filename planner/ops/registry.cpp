#include "planner/ops/registry.h"

#include <algorithm>

#include "planner/ops/aten/families.h"

namespace dtplan {
namespace {

/// Splits a name into "namespace.op" and an overload, which may be empty.
std::pair<std::string, std::string> split_name(std::string_view written, const auto& known) {
  if (written.starts_with("torch.ops.")) written.remove_prefix(10);
  std::string name(written);
  if (const size_t colons = name.find("::"); colons != std::string::npos) name.replace(colons, 2, ".");
  const size_t dot = name.find('.');
  if (dot == std::string::npos || known.contains("aten." + name.substr(0, dot))) name.insert(0, "aten.");
  const size_t end = name.find('.', name.find('.') + 1);
  return {name.substr(0, end), end == std::string::npos ? "" : name.substr(end + 1)};
}

}  // namespace

const Registry& Registry::built_in() {
  static const Registry registry = [] {
    Registry all;
    aten::define_all(all);
    return all;
  }();
  return registry;
}

void Registry::define(std::string_view signature, BodyWriter write) {
  Definition definition{Signature::parse(signature), std::move(write)};
  definitions_[definition.signature.name].push_back(std::move(definition));
}

Resolution Registry::resolve(std::string_view name, const std::vector<Argument>& arguments) const {
  const auto [base, overload] = split_name(name, definitions_);
  std::string complaint;
  if (const auto found = definitions_.find(base); found != definitions_.end()) {
    for (const Definition& definition : found->second) {
      const Signature& signature = definition.signature;
      if (!overload.empty() && std::ranges::count(signature.overloads, overload) == 0) continue;
      const std::string mismatch = signature.mismatch(arguments);
      if (mismatch.empty())
        return {base + "." + (overload.empty() ? signature.overloads[0] : overload), &definition};
      if (complaint.empty())
        complaint = fmt::format("{}; {} takes ({})", mismatch, base, signature.parameter_text);
    }
  }
  if (!complaint.empty()) throw InputError("{}", complaint);
  return {overload.empty() ? base : base + "." + overload, nullptr};
}

std::vector<std::string> Registry::names() const {
  std::vector<std::string> result;
  for (const auto& [base, definitions] : definitions_) {
    for (const Definition& definition : definitions) {
      for (const std::string& overload : definition.signature.overloads) {
        result.push_back(fmt::format("{}.{}", base, overload));
      }
    }
  }
  std::ranges::sort(result);
  return result;
}

}  // namespace dtplan
