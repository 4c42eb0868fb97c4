#include "planner/cost/collectives.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace dtplan {
namespace {

enum class Protocol : uint8_t { ll, ll128, simple };
constexpr std::array<std::string_view, 3> kProtocolNames = {"LL", "LL128", "Simple"};

Spread spread_over_domains(const Mesh& mesh, AxisSet axes, int gpus) {
  const std::vector<int> offsets = mesh.group(0, axes);
  Spread worst{count(offsets), 1};
  if (gpus == 0) return worst;
  // Groups that start alike in a domain lie alike.
  std::vector<bool> seen(std::min(gpus, mesh.rank_count()));
  for (const int leader : mesh.group(0, ~axes)) {
    if (seen[leader % gpus]) continue;
    seen[leader % gpus] = true;
    int domains = 0;
    for (size_t first = 0, next = 0; first < offsets.size(); first = next, ++domains) {
      while (next < offsets.size() && (leader + offsets[next]) / gpus == (leader + offsets[first]) / gpus)
        ++next;
      worst.members = std::min(worst.members, static_cast<int>(next - first));
    }
    worst.domains = std::max(worst.domains, domains);
  }
  return worst;
}

}  // namespace

std::vector<Spread> spread_of(const Mesh& mesh, AxisSet axes, const Cluster& cluster) {
  if (mesh.has_pipeline()) return spread_of(mesh.whole(), mesh.in_whole(axes), cluster);
  std::vector<Spread> spread;
  for (const NetworkLevel& level : cluster.levels)
    spread.push_back(spread_over_domains(mesh, axes, level.gpus));
  return spread;
}

std::vector<Spread> spread_of(int ranks, int nodes, const Cluster& cluster) {
  std::vector<Spread> spread;
  const int per_node = ranks / nodes;
  for (const NetworkLevel& level : cluster.levels) {
    int domains = 1;
    if (level.gpus != 0) {
      const int nodes_per_domain = std::max(1, level.gpus / cluster.host.gpus);
      const int domains_per_node =
          level.gpus < cluster.host.gpus ? static_cast<int>(ceil_div(per_node, level.gpus)) : 1;
      domains = static_cast<int>(ceil_div(nodes, nodes_per_domain)) * domains_per_node;
    }
    spread.push_back({ranks / domains, domains});
  }
  return spread;
}

class CollectiveModel::Builder {
 public:
  Builder(CollectiveModel& model, const Cluster& cluster, const std::vector<Spread>& spread)
      : model_(model), ranks_(spread.back().members) {
    Spread inner{1, spread.back().members};
    for (int level = 0; level < count(spread); ++level) {
      if (spread[level].domains < inner.domains)
        tiers_.push_back({&cluster.levels[level], level == 0, inner, spread[level]});
      inner = spread[level];
    }
  }

  void run() {
    if (tiers_.empty()) return;
    model_.ramp_us_ = outermost().level->tuning.ramp_us;
    for (const Protocol protocol : {Protocol::ll, Protocol::ll128, Protocol::simple}) {
      add_rings(protocol);
      add_tree(protocol);
    }
    add_switch_reduction();
    add_aggregated_trees();
    add_point_to_point();
  }

 private:
  /// A level that the group crosses.
  struct Tier {
    const NetworkLevel* level;
    bool is_in_node;
    Spread inner, outer;

    /// The inner domains in one of its own.
    double fan() const { return static_cast<double>(inner.domains) / outer.domains; }
    double hop_us(Protocol protocol) const {
      if (protocol == Protocol::ll) return level->hop_us;
      return level->hop_us *
             (protocol == Protocol::ll128 ? level->tuning.ll128_hop : level->tuning.simple_hop);
    }
    /// NCCL's trees are chains inside a node.
    double tree_us(Protocol protocol) const {
      const double depth = is_in_node && level->gpus != 0 ? fan() - 1 : std::max(1.0, std::log2(fan()));
      return depth * hop_us(protocol) * level->tuning.tree_hop;
    }
    /// A double binary tree sends everything twice, but two nodes only swap halves twice.
    double tree_passes() const { return (fan() <= 2 ? 1 : 2) / level->tuning.tree_rate; }
  };

  const Tier& outermost() const { return tiers_.back(); }

  /// A group leaves a domain through the links of all its members there. Those of other GPUs are busy with
  /// the other groups, which run at the same time.
  double us_per_byte(const Tier& tier, Protocol protocol) const {
    const LinkTuning& tuning = tier.level->tuning;
    double gb_per_s = tier.level->gb_per_s * tier.inner.members;
    if (protocol != Protocol::simple)
      gb_per_s *= protocol == Protocol::ll ? tuning.ll_rate : tuning.ll128_rate;
    if (&tier != &outermost()) gb_per_s *= outermost().level->tuning.inner_rate;
    return 1e-3 / gb_per_s;
  }

  void add(MoveKind kind, const Method& method) { model_.methods_[static_cast<int>(kind)].push_back(method); }

  void add_rings(Protocol protocol) {
    const double least_step = outermost().level->tuning.inner_hop * outermost().hop_us(protocol);
    double latency = 0;
    double per_byte = 0;
    for (const Tier& tier : tiers_) {
      latency += (tier.inner.domains - tier.outer.domains) * std::max(tier.hop_us(protocol), least_step);
      per_byte = std::max(per_byte, us_per_byte(tier, protocol));
    }
    const std::string_view name = kProtocolNames[static_cast<int>(protocol)];
    const double others = (ranks_ - 1) / ranks_;
    add(MoveKind::all_gather, {"ring", name, latency, others * per_byte, true});
    add(MoveKind::reduce_scatter, {"ring", name, latency, others * per_byte, true});
    add(MoveKind::all_reduce, {"ring", name, 2 * latency, 2 * others * per_byte, true});
    add(MoveKind::broadcast, {"ring", name, latency, per_byte, true});
  }

  void add_tree(Protocol protocol) {
    Method tree{"tree", kProtocolNames[static_cast<int>(protocol)], 0, 0, false};
    for (const Tier& tier : tiers_) {
      tree.latency_us += 2 * tier.tree_us(protocol);
      tree.us_per_byte = std::max(tree.us_per_byte, tier.tree_passes() * us_per_byte(tier, protocol));
    }
    add(MoveKind::all_reduce, tree);
  }

  /// NVLS: each GPU sends its buffer to the switch once, and then its share of the sum. Trees join the nodes.
  void add_switch_reduction() {
    const Tier& node = tiers_.front();
    const LinkTuning& tuning = node.level->tuning;
    if (!node.is_in_node || tuning.switch_rate == 0 || node.fan() <= 2) return;
    Method method{tiers_.size() == 1 ? "NVLS" : "NVLS tree", "Simple", node.level->hop_us * tuning.switch_hop,
                  (1 + 1 / node.fan()) * us_per_byte(node, Protocol::simple) / tuning.switch_rate, false};
    for (auto tier = tiers_.begin() + 1; tier != tiers_.end(); ++tier) {
      method.latency_us += 2 * tier->tree_us(Protocol::simple);
      const double passes = tier->fan() <= 2 ? kPairedNodes : tier->tree_passes();
      method.us_per_byte = std::max(method.us_per_byte, passes * us_per_byte(*tier, Protocol::simple));
    }
    add(MoveKind::all_reduce, method);
  }

  /// PAT, for groups with one rank in each node. The constants are those of NCCL's tuning model.
  void add_aggregated_trees() {
    constexpr double kRate = 0.75;
    constexpr double kPeerUs = 2.8;
    if (tiers_.front().is_in_node) return;
    Method method{"PAT", "Simple", kPeerUs * ranks_, 0, false};
    for (const Tier& tier : tiers_) {
      method.latency_us += tier.tree_us(Protocol::ll128);
      method.us_per_byte =
          std::max(method.us_per_byte, (ranks_ - 1) / ranks_ * us_per_byte(tier, Protocol::simple) / kRate);
    }
    add(MoveKind::all_gather, method);
    add(MoveKind::reduce_scatter, method);
  }

  /// Each rank sends through its own links only. Small messages go by the low-latency protocol.
  void add_point_to_point() {
    for (const Protocol protocol : {Protocol::ll, Protocol::simple}) {
      Method direct{"direct", kProtocolNames[static_cast<int>(protocol)], outermost().hop_us(protocol), 0,
                    false};
      Method exchange = direct;
      for (const Tier& tier : tiers_) {
        const NetworkLevel& level = *tier.level;
        const double per_byte = 1e-3 / level.gb_per_s / (protocol == Protocol::ll ? level.tuning.ll_rate : 1);
        const double peers = std::max(1, tier.outer.members - tier.inner.members);
        direct.us_per_byte = std::max(direct.us_per_byte, per_byte);
        exchange.latency_us += peers * level.hop_us * level.tuning.peer_hop;
        exchange.us_per_byte =
            std::max(exchange.us_per_byte, peers / ranks_ * per_byte / level.tuning.all_to_all_rate);
      }
      add(MoveKind::permute, direct);
      add(MoveKind::all_to_all, exchange);
    }
  }

  /// The passes over the link between two nodes that sum in their switches, with the protocol's overhead.
  static constexpr double kPairedNodes = 1.03;

  CollectiveModel& model_;
  double ranks_;
  std::vector<Tier> tiers_;
};

CollectiveModel::CollectiveModel(const Cluster& cluster, const std::vector<Spread>& spread)
    : launch_us_(cluster.collective_launch_us) {
  Builder(*this, cluster, spread).run();
}

CollectiveModel::Estimate CollectiveModel::estimate(MoveKind kind, double bytes) const {
  const std::vector<Method>& methods = methods_[static_cast<int>(kind)];
  Estimate best{methods.empty() ? 0 : std::numeric_limits<double>::infinity(), "", ""};
  for (const Method& method : methods) {
    const double latency = method.latency_us;
    const double transfer = bytes * method.us_per_byte;
    const double time =
        (method.hides_latency ? std::sqrt(latency * latency + transfer * transfer) : latency + transfer) +
        std::sqrt(ramp_us_ * transfer);
    if (time < best.microseconds) best = {time, method.algorithm, method.protocol};
  }
  best.microseconds += launch_us_;
  return best;
}

}  // namespace dtplan
