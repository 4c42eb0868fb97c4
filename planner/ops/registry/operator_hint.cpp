#include "planner/ops/registry/operator_hint.h"

#include "planner/base/text.h"

namespace dtplan {

std::string operator_hint(const Registry& registry, std::string_view written) {
  const std::vector<std::string> names = registry.names();
  const OperatorName name = registry.parse_name(written);
  const std::string whole = name.base + "." + (name.overload.empty() ? "default" : name.overload);
  std::vector<std::string> bases;
  for (const std::string& known : names) bases.push_back(known.substr(0, known.rfind('.')));
  std::string hint = did_you_mean(whole, names);
  if (hint.empty()) hint = did_you_mean(name.base, bases);
  return hint.empty() ? did_you_mean("aten." + name.base, names) : hint;
}

}  // namespace dtplan
