#include "planner/io/problems/iopddl_reader.h"

#include <map>

#include "planner/base/text.h"
#include "planner/io/problems/json_stream.h"

namespace dtplan::io {
namespace {

using solver::IntegerProblem;
using solver::Wide;

class Reader {
 public:
  explicit Reader(const Path& path) : in_(path) {}

  IntegerProblem read() {
    members({{"problem", [&] { read_problem(); }}});
    in_.expect_end();
    if (!has_nodes_) throw InputError(R"(it has no "problem" with "nodes", so it is not an IOPDDL problem)");
    assemble_nodes();
    assemble_edges();
    return std::move(problem_);
  }

 private:
  using Pair = std::pair<int64_t, int64_t>;

  void members(const std::map<std::string, std::function<void()>>& readers) {
    in_.object([&](const std::string& key) {
      if (const auto reader = readers.find(key); reader != readers.end()) return reader->second();
      if (key == "comment" || key == "$schema") return in_.skip_value();
      std::vector<std::string> known;
      for (const auto& entry : readers) known.push_back(entry.first);
      const std::string hint = did_you_mean(lowercase(key), known);
      in_.fail(
          fmt::format("unknown key \"{}\"{}", key,
                      hint.empty() ? "; an IOPDDL problem has only " + join(known, ", ") + " here" : hint));
    });
  }

  void read_problem() {
    const auto nodes = [&] {
      has_nodes_ = true;
      members({{"intervals", [&] { intervals_ = pairs("an interval is [start, end]"); }},
               {"costs", [&] { node_costs_ = lists(true); }},
               {"usages", [&] { usages_ = lists(false); }}});
    };
    const auto edges = [&] {
      members({{"nodes", [&] { ends_ = pairs("an edge joins two nodes, as [u, v]"); }},
               {"costs", [&] { edge_costs_ = lists(true); }}});
    };
    const auto limit = [&] {
      if (!in_.take_null()) problem_.usage_limit = in_.integer();
      if (problem_.usage_limit < 0 && problem_.usage_limit)
        in_.fail("usage_limit is negative; leave it out for no limit");
    };
    members(
        {{"name", [&] { in_.skip_value(); }}, {"nodes", nodes}, {"edges", edges}, {"usage_limit", limit}});
  }

  std::vector<Pair> pairs(std::string_view shape) {
    std::vector<Pair> result;
    in_.array([&] {
      numbers_.clear();
      in_.array([&] {
        const Wide value = in_.integer();
        if (value < INT64_MIN || value > INT64_MAX)
          in_.fail("this number does not fit in 64 bits, the limit");
        numbers_.push_back(static_cast<int64_t>(value));
      });
      if (numbers_.size() != 2)
        in_.fail(fmt::format("this list has {} entries, but {}", numbers_.size(), shape));
      result.emplace_back(numbers_[0], numbers_[1]);
    });
    return result;
  }

  std::vector<int> lists(bool may_be_negative) {
    constexpr size_t kMaxEntries = size_t{1} << 26;
    std::vector<int> result;
    in_.array([&] {
      numbers_.clear();
      in_.array([&] {
        const Wide value = in_.integer();
        if (value < 0 && !may_be_negative) in_.fail("a usage is negative; give the bytes that it takes");
        if (numbers_.size() == kMaxEntries) in_.fail("this list has more than 2^26 entries, the limit");
        numbers_.push_back(problem_.lists.pack(value));
      });
      result.push_back(problem_.lists.add(numbers_));
    });
    return result;
  }

  void assemble_nodes() {
    if (intervals_.size() != node_costs_.size() || usages_.size() != node_costs_.size()) {
      throw InputError(
          "problem.nodes has {} intervals, {} costs and {} usages; give one of each for every node",
          intervals_.size(), node_costs_.size(), usages_.size());
    }
    for (int node = 0; node < count(node_costs_); ++node) {
      problem_.nodes.push_back(
          {node_costs_[node], usages_[node], intervals_[node].first, intervals_[node].second});
      const size_t strategies = problem_.lists.size(node_costs_[node]);
      if (strategies == 0)
        throw InputError("problem.nodes.costs[{}] is empty; a node needs a strategy", node);
      if (problem_.lists.size(usages_[node]) != strategies) {
        throw InputError(
            "problem.nodes.usages[{}] has {} entries, but the node has {} costs; give one a strategy", node,
            problem_.lists.size(usages_[node]), strategies);
      }
    }
  }

  void assemble_edges() {
    if (ends_.size() != edge_costs_.size()) {
      throw InputError("problem.edges has {} pairs of nodes and {} costs; give one of each for every edge",
                       ends_.size(), edge_costs_.size());
    }
    for (size_t index = 0; index < ends_.size(); ++index) {
      for (const int64_t node : {ends_[index].first, ends_[index].second}) {
        if (node < 0 || node >= count(problem_.nodes)) {
          throw InputError("problem.edges.nodes[{}] names node {}, but there are {} nodes, counted from 0",
                           index, node, problem_.nodes.size());
        }
      }
      const IntegerProblem::Edge edge{static_cast<int>(ends_[index].first),
                                      static_cast<int>(ends_[index].second), edge_costs_[index]};
      const size_t rows = problem_.strategies(edge.u);
      const size_t columns = problem_.strategies(edge.v);
      if (problem_.lists.size(edge.costs) != rows * columns) {
        throw InputError("problem.edges.costs[{}] has {} entries, but nodes {} and {} need {} x {}", index,
                         problem_.lists.size(edge.costs), edge.u, edge.v, rows, columns);
      }
      problem_.edges.push_back(edge);
    }
  }

  JsonStream in_;
  IntegerProblem problem_;
  bool has_nodes_ = false;
  std::vector<int64_t> numbers_;
  std::vector<Pair> intervals_, ends_;
  std::vector<int> node_costs_, usages_, edge_costs_;
};

}  // namespace

IntegerProblem read_iopddl(const Path& path) {
  return in_file(path, [&] { return Reader(path).read(); });
}

}  // namespace dtplan::io
