#include "planner/solver/branch_and_bound/neighbourhoods.h"

#include <numeric>
#include <utility>

namespace dtplan::solver {
namespace {

/// A node with more edges than any op within a layer has is a hub: it serves many layers.
constexpr int kHubDegree = 20;

}  // namespace

Neighbourhoods::Neighbourhoods(const Problem& problem) : problem_(problem), incidence_(problem) {
  for (int node = 0; node < problem.node_count(); ++node) {
    if (count(incidence_.edges(node)) > kHubDegree) hubs_.push_back(node);
  }
  records_[below_hubs].work += 5e4 * problem.node_count();
}

void Neighbourhoods::remember(Choice choice, Random& random) {
  // The pool of parents for crossover. A larger one is more varied, but staler.
  constexpr int kMaxKept = 24;
  constexpr int kKeptForGood = 4;  // The first come from the whole problem's multipliers.
  if (std::ranges::count(others_, choice) > 0) return;
  if (count(others_) < kMaxKept) return others_.push_back(std::move(choice));
  others_[kKeptForGood + random.below(kMaxKept - kKeptForGood)] = std::move(choice);
}

double Neighbourhoods::share(int kind) const {
  // A kind that has gained nothing of late still runs, or it could never show that it pays again.
  constexpr double kMinShare = 0.25;
  double best_rate = 0;
  for (const Record& record : records_) best_rate = std::max(best_rate, record.gain / record.work);
  return kMinShare + (best_rate > 0 ? records_[kind].gain / records_[kind].work / best_rate : 0);
}

std::vector<Neighbourhoods::Kind> Neighbourhoods::next_kinds(int threads, double longest,
                                                             double total) const {
  // Several searches a thread even out their lengths. Too many would all start from a stale incumbent.
  constexpr int kMinAThread = 4;
  constexpr int kMaxAThread = 64;
  constexpr double kNever = std::numeric_limits<double>::infinity();
  std::vector<double> turns;
  for (const Record& record : records_) turns.push_back(record.turn);
  if (others_.empty()) turns[crossover] = kNever;
  if (hubs_.empty()) turns[below_hubs] = kNever;
  const int least = total > 0 ? 0 : kMinAThread * threads;
  std::vector<Kind> kinds;
  while (count(kinds) < least || (total < threads * longest && count(kinds) < kMaxAThread * threads)) {
    const Kind kind = kinds.emplace_back(static_cast<Kind>(argmin(turns.data(), count(turns))));
    const double work = records_[kind].work;
    turns[kind] += work / share(kind);
    longest = std::max(longest, work);
    total += work;
  }
  std::ranges::stable_sort(kinds, {}, [&](Kind kind) { return -records_[kind].work; });
  return kinds;
}

void Neighbourhoods::free_node(int node, StateLists& states) const {
  states[node] = indices(problem_.state_counts[node]);
}

void Neighbourhoods::free_below_hubs(Random& random, StateLists& states) const {
  for (int node = 0; node < problem_.node_count(); ++node) {
    if (count(incidence_.edges(node)) <= kHubDegree) free_node(node, states);
  }
  if (records_[below_hubs].is_new) return;
  if (!others_.empty() && random.below(2) == 0) {
    const Choice& other = others_[random.below(count(others_))];
    for (const int hub : hubs_) insert_sorted(states[hub], other[hub]);
    return;
  }
  // Hubs that share a neighbour are likely to change together.
  const int first = hubs_[random.below(count(hubs_))];
  free_node(first, states);
  for (int node = first, steps = random.below(200); steps > 0; --steps) {
    const std::span<const int> edges = incidence_.edges(node);
    node = Side(problem_, problem_.costs[edges[random.below(count(edges))]], node).other();
    free_node(node, states);
    if (random.below(4) == 0) node = first;
  }
}

int Neighbourhoods::region_seed(const Choice& centre, Random& random) const {
  // Rejection sampling for a node on which the two differ. If so many miss, they hardly differ.
  constexpr int kTries = 200;
  int seed = random.below(count(centre));
  if (others_.empty() || random.below(2) == 0) return seed;
  const Choice& other = others_[random.below(count(others_))];
  for (int tries = 0; tries < kTries && other[seed] == centre[seed]; ++tries)
    seed = random.below(count(centre));
  return seed;
}

void Neighbourhoods::free_region(int seed, int size, Random& random, StateLists& states) const {
  // The next node is any of this many at the front of the breadth-first queue, so regions differ in shape.
  constexpr int kJitter = 12;
  // A node that every layer touches would scatter the region over all of them.
  const int hub_degree = 6 + random.below(20);
  const bool frees_hubs = random.below(2) == 0;
  std::vector<int> open{seed};
  for (int taken = 0, next = 0; taken < size && next < count(open); ++next) {
    std::swap(open[next], open[next + random.below(std::min(count(open) - next, kJitter))]);
    const int node = open[next];
    const bool is_hub = count(incidence_.edges(node)) > hub_degree && next > 0;
    if (states[node].size() > 1 || (is_hub && !frees_hubs)) continue;
    ++taken;
    free_node(node, states);
    if (is_hub) continue;
    for (const int edge : incidence_.edges(node)) {
      const int other = Side(problem_, problem_.costs[edge], node).other();
      if (states[other].size() == 1) open.push_back(other);
    }
  }
}

StateLists Neighbourhoods::draw(Kind kind, const Choice& centre, Random& random) const {
  StateLists states;
  states.reserve(centre.size());
  for (const int state : centre) states.push_back({state});
  if (kind == below_hubs) {
    free_below_hubs(random, states);
  } else if (kind == crossover) {
    for (int parents = 1 + random.below(4); parents > 0; --parents) {
      const Choice& other = others_[random.below(count(others_))];
      for (int node = 0; node < count(states); ++node) insert_sorted(states[node], other[node]);
    }
  } else {
    const int regions = kind == one_region    ? 1
                        : kind == few_regions ? 2 + random.below(3)
                                              : 8 + random.below(24);
    for (int region = 0; region < regions; ++region)
      free_region(region_seed(centre, random), 1 + static_cast<int>(records_[kind].size) / regions, random,
                  states);
  }
  return states;
}

void Neighbourhoods::record(Kind kind, bool was_finished, double work, double gain) {
  // Growing by 8% after a finished search and shrinking by 12% after another, the size settles where about
  // five in eight finish. Below this many nodes a region holds no trade.
  constexpr double kSmallest = 16;
  Record& record = records_[kind];
  record.size = std::max(kSmallest,
                         std::min<double>(record.size * (was_finished ? 1.08 : 0.88), problem_.node_count()));
  const double weight = std::exchange(record.is_new, false) ? 1 : std::clamp(work / 1e9, 0.05, 0.5);
  record.work += weight * (work + 1 - record.work);
  record.gain += weight * (gain - record.gain);
  record.turn += work / share(kind);
}

}  // namespace dtplan::solver
