#include "planner/search/presets/strategy_names.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "planner/base/text.h"

namespace dtplan {

std::string usual_strategy_name(std::string_view typed) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 9> kAliases = {
      {{"dp", "ddp"},
       {"zero0", "ddp"},
       {"noshard", "ddp"},
       {"shardgradop", "zero2"},
       {"zero3", "fsdp"},
       {"fsdp1", "fsdp"},
       {"fsdp2", "fsdp"},
       {"fullshard", "fsdp"},
       {"hybridshard", "hsdp"}}};
  std::string text = lowercase(typed);
  std::ranges::replace(text, ',', '+');
  std::erase_if(text, [](char letter) { return letter == '-' || letter == '_' || letter == ' '; });

  std::vector<std::string> parts;
  bool has_tp = false;
  for (std::string_view part : split(text, '+')) {
    if (!has_tp && (part.starts_with("tp") || part.ends_with("tp"))) {
      has_tp = true;
      part = part.substr(part.starts_with("tp") ? 2 : 0, part.size() - 2);
      if (part.empty()) continue;
    }
    const auto* const alias = std::ranges::find(kAliases, part, [](const auto& pair) { return pair.first; });
    parts.emplace_back(alias == kAliases.end() ? part : alias->second);
  }
  if (has_tp) {
    std::erase(parts, "ddp");
    parts.emplace_back("tp");
  }
  return join(parts, "+");
}

}  // namespace dtplan
