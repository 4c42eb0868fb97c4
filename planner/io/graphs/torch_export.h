#pragma once

#include <optional>
#include <string>

#include "planner/io/graphs/symbolic_size.h"
#include "planner/models/model.h"

namespace dtplan::io {

/// Reads the graph JSON that torch.export.save writes; nothing if `text` is some other document.
/// A symbolic size that `dims` leaves out takes the export's example value.
std::optional<Model> model_from_export(std::string& text, const DimValues& dims, const CustomRules& rules);

/// From the numbering of PyTorch's export schema. A complex dtype gives that of its parts.
DType dtype_from_export(int64_t code);
bool is_complex_in_export(int64_t code);

}  // namespace dtplan::io
