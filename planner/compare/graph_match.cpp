#include "planner/compare/graph_match.h"

#include <algorithm>
#include <queue>
#include <tuple>
#include <utility>
#include <vector>

#include "planner/models/model.h"

namespace dtplan {
namespace {

/// A graph's inputs, nodes and outputs as vertices of one kind, numbered in that order, with hashes that
/// depend neither on tensors' names nor on the order of independent ops.
struct Outline {
  struct Edge {
    int vertex;
    int slot;  ///< Of the end that reads.
  };
  /// Of a vertex, of all that leads to it, and of all that follows from it.
  struct Hashes {
    uint64_t own = 0, past = 0, future = 0;
  };
  struct Vertex {
    Hashes form;   ///< Operators and their wiring alone.
    Hashes exact;  ///< With types, arguments and pins.
    uint64_t name = 0;
    uint64_t module = 0;  ///< 0 if it has none.
    uint64_t path = 0;    ///< Likewise; only an input has one.
    bool is_input = false;
    std::vector<Edge> operands{}, readers{};
  };

  /// `pinned` is the graph's model, or null to leave pins out.
  Outline(const Graph& graph, const Model* pinned);

  std::vector<Vertex> vertices;
};

uint64_t hash_of(std::string_view text) { return Hash{}(text); }

uint64_t hash_of(const Graph& graph, const Model* pinned, TensorId tensor) {
  const TensorType& type = graph.tensors[tensor].type;
  const bool has_pin = pinned != nullptr && pinned->tensor_pins.contains(tensor);
  return mix(mix(Hash{}(type.shape), static_cast<uint64_t>(type.dtype)),
             has_pin ? Hash{}(pinned->tensor_pins.at(tensor)) : 0);
}

uint64_t hash_of(const Operation& operation) {
  uint64_t hash = operation.is_fallback() ? 1 : 0;
  // A sum, since a file may list the arguments in any order.
  for (const auto& [name, value] : operation.arguments) hash += mix(hash_of(name), hash_of(to_string(value)));
  return hash;
}

void spread(std::vector<Outline::Vertex>& vertices, Outline::Hashes Outline::Vertex::*which) {
  for (Outline::Vertex& vertex : vertices) {
    Outline::Hashes& hashes = vertex.*which;
    hashes.past = hashes.own;
    for (const Outline::Edge& operand : vertex.operands)
      hashes.past = mix(hashes.past, (vertices[operand.vertex].*which).past);
  }
  for (auto vertex = vertices.rbegin(); vertex != vertices.rend(); ++vertex) {
    uint64_t readers = 0;
    for (const Outline::Edge& reader : vertex->readers)
      readers += mix((vertices[reader.vertex].*which).future, reader.slot);
    ((*vertex).*which).future = mix(((*vertex).*which).own, readers);
  }
}

Outline::Outline(const Graph& graph, const Model* pinned) {
  std::vector<int> makers(graph.tensors.size());
  std::vector<int> results(graph.tensors.size());
  const auto add = [&](uint64_t form, uint64_t details, std::string_view name) -> Vertex& {
    return vertices.emplace_back(Vertex{{form}, {mix(form, details)}, hash_of(name)});
  };
  const auto read = [&](TensorId tensor) {
    Vertex& reader = vertices.back();
    const int slot = count(reader.operands);
    vertices[makers[tensor]].readers.push_back({count(vertices) - 1, slot});
    reader.operands.push_back({makers[tensor], slot});
    reader.exact.own = mix(reader.exact.own, results[tensor]);
  };

  for (const GraphInput& input : graph.inputs) {
    makers[input.tensor] = count(vertices);
    Vertex& vertex =
        add(hash_of("input"), mix(hash_of(graph, pinned, input.tensor), static_cast<int>(input.kind)),
            graph.tensors[input.tensor].name);
    vertex.path = hash_of(input.path);
    vertex.is_input = true;
  }
  std::unordered_map<const Operation*, uint64_t> arguments;
  for (const Node& node : graph.nodes) {
    uint64_t details = memoized(arguments, node.operation.get(), [&] { return hash_of(*node.operation); });
    for (int result = 0; result < count(node.outputs); ++result) {
      details = mix(details, hash_of(graph, pinned, node.outputs[result]));
      makers[node.outputs[result]] = count(vertices);
      results[node.outputs[result]] = result;
    }
    add(mix(hash_of(node.operation->name), node.phase == Phase::recomputation ? 1 : 0), details,
        node.outputs.empty() ? "" : graph.tensors[node.outputs[0]].name)
        .module = hash_of(node.module);
    // In a training step, an op that reads no values names the first input, whichever that is.
    const bool reads_nothing = std::ranges::count(node.body().reads, true) == 0;
    for (const TensorId input : node.inputs) {
      if (!reads_nothing || graph.tensors[input].producer != kNone) read(input);
    }
  }
  for (int index = 0; index < count(graph.outputs); ++index) {
    const GraphOutput& output = graph.outputs[index];
    const PlacementText* pin = pinned == nullptr ? nullptr : pinned->output_pin(index);
    add(hash_of("output"), pin == nullptr ? 0 : Hash{}(*pin), output.name);
    read(output.tensor);
    if (output.placed_like() != kNone) read(graph.inputs[output.placed_like()].tensor);
  }
  spread(vertices, &Vertex::form);
  spread(vertices, &Vertex::exact);
}

using Vertex = Outline::Vertex;
using Edges = std::vector<Outline::Edge>;

/// Takes the likeliest pair first. Each pair that is taken makes its neighbours likelier, so the match grows
/// out from what is certain and closes round an edit from both sides.
class Matcher {
 public:
  Matcher(const Outline& before, const Outline& after)
      : olds_(before.vertices), news_(after.vertices), pairing_(olds_.size(), news_.size()) {}

  Pairing run() {
    seed([](const Vertex& vertex) { return vertex.path; });
    seed([](const Vertex& vertex) { return mix(mix(vertex.exact.past, vertex.exact.future), vertex.name); });
    seed([](const Vertex& vertex) { return mix(vertex.exact.past, vertex.exact.future); });
    seed([](const Vertex& vertex) { return mix(vertex.form.past, vertex.form.future); });
    seed([](const Vertex& vertex) { return vertex.is_input ? vertex.name : 0; });
    grow();
    // What edits have cut off from all of that.
    seed([](const Vertex& vertex) { return vertex.exact.past; });
    seed([](const Vertex& vertex) { return vertex.exact.future; });
    seed([](const Vertex& vertex) { return vertex.module == 0 ? 0 : mix(vertex.module, vertex.exact.own); });
    grow();
    return std::move(pairing_);
  }

 private:
  /// Pairs, in order, the free vertices that share a key, if both sides have as many. A key of 0 is none.
  void seed(uint64_t (*key_of)(const Vertex&)) {
    HashMap<uint64_t, std::pair<std::vector<int>, std::vector<int>>> groups;
    for (int index = 0; index < count(olds_); ++index) {
      if (pairing_.to_new[index] == kNone) groups[key_of(olds_[index])].first.push_back(index);
    }
    for (int index = 0; index < count(news_); ++index) {
      if (pairing_.to_old[index] == kNone) groups[key_of(news_[index])].second.push_back(index);
    }
    groups.erase(0);
    for (const auto& [key, group] : groups) {
      if (group.first.size() != group.second.size()) continue;
      for (size_t at = 0; at < group.first.size(); ++at) propose(group.first[at], group.second[at]);
    }
  }

  /// The share of the two vertices' edges that lead to partners.
  double agreement(const Edges& olds, const Edges& news) const {
    if (olds.empty() || news.empty() || is_crowd(olds, news)) return 0;
    const auto agreeing = std::ranges::count_if(olds, [&](const Outline::Edge& old_edge) {
      return std::ranges::any_of(news, [&](const Outline::Edge& edge) {
        return edge.slot == old_edge.slot && edge.vertex == pairing_.to_new[old_edge.vertex];
      });
    });
    return static_cast<double>(agreeing) / static_cast<double>(std::max(olds.size(), news.size()));
  }

  /// The weights only rank the evidence: a parameter's path is decisive, paired neighbours come next, then
  /// equal modules and hashes, and an op's name only breaks ties.
  double likelihood(const Vertex& a, const Vertex& b) const {
    const auto if_same = [](uint64_t one, uint64_t other, double weight) {
      return one == other && one != 0 ? weight : 0;
    };
    return if_same(a.path, b.path, 100) + if_same(a.module, b.module, 4) +
           if_same(a.name, b.name, a.is_input ? 3 : 0.01) + if_same(a.exact.own, b.exact.own, 2) +
           if_same(a.exact.past, b.exact.past, 3) + if_same(a.exact.future, b.exact.future, 3) +
           if_same(a.form.past, b.form.past, 3) + if_same(a.form.future, b.form.future, 3) +
           8 * agreement(a.operands, b.operands) + 8 * agreement(a.readers, b.readers);
  }

  void propose(int old_one, int new_one) {
    if (is_free(old_one, new_one) && olds_[old_one].form.own == news_[new_one].form.own)
      proposals_.emplace(likelihood(olds_[old_one], news_[new_one]), -new_one, -old_one);
  }

  /// Whether there are too many pairs of edges to try. A tensor that every layer reads says nothing of which
  /// reader is which.
  static bool is_crowd(const Edges& olds, const Edges& news) { return olds.size() * news.size() > 4096; }

  void propose_all(const Edges& olds, const Edges& news, bool same_slot) {
    if (is_crowd(olds, news)) {
      for (size_t at = 0; same_slot && at < std::min(olds.size(), news.size()); ++at)
        propose(olds[at].vertex, news[at].vertex);
      return;
    }
    for (const Outline::Edge& old_edge : olds) {
      for (const Outline::Edge& edge : news) {
        if (!same_slot || edge.slot == old_edge.slot) propose(old_edge.vertex, edge.vertex);
      }
    }
  }

  /// The far ends of `edges`, and of those of any free vertex there, which may have been inserted or removed.
  static Edges one_further(const Edges& edges, const std::vector<Vertex>& vertices, Edges Vertex::*way,
                           const std::vector<int>& partners) {
    Edges reached = edges;
    for (const Outline::Edge& edge : edges) {
      const Edges& next = vertices[edge.vertex].*way;
      if (partners[edge.vertex] == kNone) reached.insert(reached.end(), next.begin(), next.end());
    }
    return reached;
  }

  void take_proposals() {
    while (!proposals_.empty()) {
      const int new_one = -std::get<1>(proposals_.top());
      const int old_one = -std::get<2>(proposals_.top());
      proposals_.pop();
      if (!is_free(old_one, new_one)) continue;
      pairing_.pair(old_one, new_one);
      taken_.push_back(old_one);
      propose_all(olds_[old_one].operands, news_[new_one].operands, true);
      propose_all(olds_[old_one].readers, news_[new_one].readers, false);
    }
  }

  /// Where growth stops, it looks past one op.
  void grow() {
    for (take_proposals(); !taken_.empty(); take_proposals()) {
      for (const int old_one : std::exchange(taken_, {})) {
        for (Edges Vertex::*way : {&Vertex::operands, &Vertex::readers}) {
          propose_all(one_further(olds_[old_one].*way, olds_, way, pairing_.to_new),
                      one_further(news_[pairing_.to_new[old_one]].*way, news_, way, pairing_.to_old), false);
        }
      }
    }
  }

  bool is_free(int old_one, int new_one) const {
    return pairing_.to_new[old_one] == kNone && pairing_.to_old[new_one] == kNone;
  }

  const std::vector<Vertex>& olds_;
  const std::vector<Vertex>& news_;
  Pairing pairing_;
  /// The indices are negated, so that the earliest wins a tie.
  std::priority_queue<std::tuple<double, int, int>> proposals_;
  std::vector<int> taken_;
};

/// The pairs among `olds` vertices from `old_start` and `news` from `new_start`.
Pairing part_of(const Pairing& all, size_t old_start, size_t olds, size_t new_start, size_t news) {
  Pairing part(olds, news);
  for (int index = 0; index < count(part.to_new); ++index) {
    const int partner = all.to_new[old_start + index];
    if (partner != kNone) part.pair(index, partner - static_cast<int>(new_start));
  }
  return part;
}

GraphMatch match_outlines(const Graph& a, const Outline& old_outline, const Graph& b,
                          const Outline& new_outline) {
  const Pairing all = Matcher(old_outline, new_outline).run();
  GraphMatch match{part_of(all, 0, a.inputs.size(), 0, b.inputs.size()),
                   part_of(all, a.inputs.size(), a.nodes.size(), b.inputs.size(), b.nodes.size()),
                   part_of(all, a.inputs.size() + a.nodes.size(), a.outputs.size(),
                           b.inputs.size() + b.nodes.size(), b.outputs.size()),
                   Pairing(a.tensors.size(), b.tensors.size())};
  for (int input = 0; input < count(a.inputs); ++input) {
    if (const int partner = match.inputs.to_new[input]; partner != kNone)
      match.tensors.pair(a.inputs[input].tensor, b.inputs[partner].tensor);
  }
  for (int node = 0; node < count(a.nodes); ++node) {
    if (match.nodes.to_new[node] == kNone) continue;
    const std::vector<TensorId>& results = b.nodes[match.nodes.to_new[node]].outputs;
    for (size_t result = 0; result < std::min(results.size(), a.nodes[node].outputs.size()); ++result)
      match.tensors.pair(a.nodes[node].outputs[result], results[result]);
  }

  match.has_same_form = all.to_new.size() == all.to_old.size() && a.tensors.size() == b.tensors.size() &&
                        std::ranges::count(all.to_new, kNone) == 0 &&
                        std::ranges::count(match.tensors.to_new, kNone) == 0;
  match.is_same = true;
  for (size_t index = 0; match.has_same_form && index < all.to_new.size(); ++index) {
    const Vertex& old_one = old_outline.vertices[index];
    const Vertex& new_one = new_outline.vertices[all.to_new[index]];
    match.has_same_form = std::ranges::equal(
        old_one.operands, new_one.operands, {},
        [&](const Outline::Edge& edge) { return all.to_new[edge.vertex]; }, &Outline::Edge::vertex);
    match.is_same = match.is_same && old_one.exact.own == new_one.exact.own;
  }
  match.is_same = match.is_same && match.has_same_form;
  return match;
}

}  // namespace

GraphMatch match_graphs(const Model& before, const Model& after) {
  return match_outlines(before.graph, {before.graph, &before}, after.graph, {after.graph, &after});
}

GraphMatch match_graphs(const Graph& before, const Graph& after) {
  return match_outlines(before, {before, nullptr}, after, {after, nullptr});
}

}  // namespace dtplan
