#include "planner/ops/tracing/subscripts.h"

#include <algorithm>
#include <cctype>

#include "planner/base/error.h"

namespace dtplan {

int letter_count(std::string_view text) {
  return static_cast<int>(std::ranges::count_if(text, [](unsigned char c) { return std::isalpha(c) != 0; }));
}

Labels parse_labels(std::string_view text, int ellipsis_dims) {
  Labels labels;
  for (size_t at = 0; at < text.size(); ++at) {
    if (at == text.find("...")) {
      for (int dim = -ellipsis_dims; dim < 0; ++dim) labels.push_back(kEllipsisEnd + dim);
      at += 2;
    } else if (letter_count(text.substr(at, 1)) == 1) {
      labels.push_back(static_cast<unsigned char>(text[at]));
    } else if (text[at] != ' ') {
      throw InputError("subscripts '{}' may hold only letters and one '...'", text);
    }
  }
  return labels;
}

}  // namespace dtplan
