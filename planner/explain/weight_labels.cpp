#include "planner/explain/weight_labels.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "planner/base/text.h"
#include "planner/explain/layer_names.h"

namespace dtplan {
namespace {

/// The same weight of every layer.
struct Kind {
  std::string name;
  int listed = 0, layers = 0;
};

/// The last `parts` dotted parts of a weight's name, not counting a closing "weight".
std::string tail_of(std::string_view name, int parts) {
  if (name.ends_with(".weight")) name.remove_suffix(std::string_view(".weight").size());
  size_t dot = name.size();
  while (parts-- > 0 && dot != std::string_view::npos)
    dot = dot == 0 ? std::string_view::npos : name.rfind('.', dot - 1);
  return std::string(name.substr(dot + 1));
}

/// The shortest tail that no weight outside `listed` has too.
std::string telling_name(const Kind& kind, const std::vector<Kind>& kinds) {
  constexpr int kMaxParts = 3;
  int parts = 1;
  const auto clashes = [&](const Kind& other) {
    return other.listed == 0 && tail_of(other.name, parts) == tail_of(kind.name, parts);
  };
  while (parts < kMaxParts && (tail_of(kind.name, parts) == "*" || std::ranges::any_of(kinds, clashes)))
    ++parts;
  return tail_of(kind.name, parts);
}

/// q_proj, k_proj and v_proj become q, k and v.
void drop_shared_ending(std::vector<std::string>& names) {
  const size_t cut = names[0].rfind('_');
  if (names.size() < 2 || cut == std::string::npos) return;
  const std::string ending = names[0].substr(cut);
  const auto has_it = [&](const std::string& name) { return name != ending && name.ends_with(ending); };
  if (!std::ranges::all_of(names, has_it)) return;
  for (std::string& name : names) name.resize(name.size() - ending.size());
}

std::string listed(std::vector<std::string> names) {
  constexpr int kMaxNames = 7;
  drop_shared_ending(names);
  const int hidden = count(names) - kMaxNames;
  if (hidden <= 0) return join(names, "/");
  names.resize(kMaxNames);
  return fmt::format("{} and {} more", join(names, "/"), hidden);
}

}  // namespace

std::string weights_label(const Graph& graph, const std::vector<int>& some, const std::vector<int>& all) {
  std::vector<Kind> kinds;
  std::map<std::string, int> places;
  const auto kind_of = [&](int input) -> Kind& {
    const auto [place, is_new] = places.emplace(fold_layers(graph.label(graph.inputs[input])), count(kinds));
    return is_new ? kinds.emplace_back(Kind{place->first}) : kinds[place->second];
  };
  for (const int input : all) ++kind_of(input).layers;
  for (const int input : some) ++kind_of(input).listed;

  // By how many layers, of how many; {0, 0} is all of them.
  std::map<std::pair<int, int>, std::vector<std::string>> names;
  for (const Kind& kind : kinds) {
    if (kind.listed == 0) continue;
    auto& alike = names[kind.listed == kind.layers ? std::pair(0, 0) : std::pair(kind.listed, kind.layers)];
    if (std::string name = telling_name(kind, kinds); std::ranges::count(alike, name) == 0)
      alike.push_back(std::move(name));
  }
  std::vector<std::string> parts;
  for (const auto& [share, alike] : names) {
    parts.push_back(listed(alike) +
                    (share.second == 0 ? "" : fmt::format(" ({} of {} layers)", share.first, share.second)));
  }
  return join(parts, ", ");
}

}  // namespace dtplan
