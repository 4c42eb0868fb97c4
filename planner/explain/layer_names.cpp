#include "planner/explain/layer_names.h"

#include "planner/base/text.h"

namespace dtplan {

std::string fold_numbers(const std::string& name, char separator) {
  std::vector<std::string> parts;
  for (const std::string_view part : split(name, separator))
    parts.emplace_back(parse_integer(part) ? "*" : part);
  return join(parts, std::string(1, separator));
}

std::string fold_layers(const std::string& name) {
  return fold_numbers(name, name.find('.') != std::string::npos ? '.' : '_');
}

}  // namespace dtplan
