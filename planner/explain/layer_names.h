#pragma once

#include <string>

namespace dtplan {

/// "layers.12.mlp.fc1" becomes "layers.*.mlp.fc1".
std::string fold_numbers(const std::string& name, char separator);
/// Likewise. A name with no dots is cut at underscores.
std::string fold_layers(const std::string& name);

}  // namespace dtplan
