#include <numeric>

#include "planner/base/parallel.h"
#include "planner/problem/formulation.h"

namespace dtplan {
namespace {

using solver::Table;
using solver::Term;
using Port = Formulation::Port;
using Transfer = Formulation::Transfer;

/// Lists the terms first and fills the distinct tables afterwards, on several threads.
class DenseBuilder {
 public:
  DenseBuilder(const Formulation& formulation, const Shortlists& shortlists,
               const Formulation::Prices* prices)
      : formulation_(formulation), prices_(prices) {
    HashMap<std::vector<int>, int> ids;
    HashMap<int, int> whole_ids;
    const auto id_of = [&](const std::vector<int>& states) {
      return memoized(ids, states, [&] { return solver::push_indexed(lists_, states); });
    };
    for (int node = 0; node < count(formulation.nodes()); ++node) {
      const int states = formulation.nodes()[node].states;
      const auto all = [&] { return id_of(solver::indices(states)); };
      const bool is_whole = shortlists.empty() || shortlists[node].empty();
      list_of_node_.push_back(is_whole ? memoized(whole_ids, states, all) : id_of(shortlists[node]));
      problem_.add_node(count(listed(node)));
    }
  }

  solver::Problem build(int threads, const Formulation::Tolls& tolls) {
    problem_.time_steps = formulation_.time_steps();
    for (int node = 0; node < count(formulation_.nodes()); ++node) {
      if (formulation_.nodes()[node].op != kNone) problem_.costs.push_back(op_term(node));
    }
    for (const Transfer& transfer : formulation_.transfers()) add_transfer(transfer);
    for (const Transfer& transfer : formulation_.transfers()) {
      if (!tolls.empty()) problem_.costs.push_back(toll_term(transfer, tolls));
    }
    for (const Formulation::Holding& holding : formulation_.holdings())
      problem_.usages.push_back({holding_term(holding), holding.begin, holding.end});

    std::vector<Table> tables(fillers_.size());
    parallel_for(count(tables), threads, [&](int index) { tables[index] = fillers_[index](); });
    std::vector<int> ids;
    ids.reserve(tables.size());
    for (Table& table : tables) ids.push_back(problem_.add_table(std::move(table)));
    for (Term& term : problem_.costs) term.table = ids[term.table];
    for (solver::Usage& usage : problem_.usages) usage.bytes.table = ids[usage.bytes.table];
    return std::move(problem_);
  }

 private:
  enum Measure : int { kOpTime, kOwnBytes, kTime, kPenalty, kBytesMade, kCopyBytes, kToll, kPrice };

  const std::vector<int>& listed(int node) const { return lists_[list_of_node_[node]]; }
  int state(const Port& port, int index) const { return formulation_.states(port)[listed(port.node)[index]]; }

  template <class Cell>
  Term term(int measure, int subject, Port rows, Port columns, Cell cell, double weight = 1) {
    const bool is_unary = rows.node == kNone;
    const std::array key = {measure,
                            subject,
                            rows.list,
                            is_unary ? kNone : list_of_node_[rows.node],
                            columns.list,
                            list_of_node_[columns.node],
                            memoized(weight_ids_, weight, [&] { return count(weight_ids_); })};
    return {is_unary ? Term::kUnary : rows.node, columns.node, memoized(filler_ids_, key, [&] {
              fillers_.emplace_back([=, this] {
                return Table::filled(is_unary ? 1 : count(listed(rows.node)), count(listed(columns.node)),
                                     cell);
              });
              return count(fillers_) - 1;
            })};
  }

  Term op_term(int node) {
    const Formulation::ChoiceNode& own = formulation_.nodes()[node];
    const double weight = prices_ != nullptr ? prices_->of_compute(prices_->period(own.job, kNone)) : 1;
    return term(
        kOpTime, own.kind, {}, {node},
        [=, this](int, int index) {
          return std::round(weight * formulation_.op_cost(own.op, listed(node)[index]));
        },
        weight);
  }

  Term price_term(const Transfer& transfer) {
    const int period = prices_->period(transfer.job, transfer.tensor);
    const bool is_activation = formulation_.space().roles()[transfer.tensor] == TensorRole::activation;
    return term(
        kPrice + 2 * period + (is_activation ? 1 : 0), transfer.access, transfer.source, transfer.target,
        [&transfer, period, is_activation, this](int i, int j) {
          double price = 0;
          formulation_.access(transfer).for_each_leg(
              state(transfer.source, i), state(transfer.target, j),
              [&](const RouteTree::Leg& leg) { price += prices_->of_move(period, is_activation, leg); });
          return std::round(transfer.runs * price);
        },
        transfer.runs);
  }

  Term holding_term(const Formulation::Holding& holding) {
    const SearchSpace& space = formulation_.space();
    return term(
        kOwnBytes, space.routes_id(holding.tensor), {}, holding.port,
        [&, this](int, int index) { return holding.bytes(space, state(holding.port, index)); },
        holding.copies);
  }

  Term pair_term(Measure measure, const Transfer& transfer) {
    const double weight = measure == kTime        ? formulation_.weight(transfer)
                          : measure == kCopyBytes ? transfer.copies
                                                  : 1;
    return term(
        measure, transfer.access, transfer.source, transfer.target,
        [&transfer, measure, weight, this](int i, int j) {
          const Access& access = formulation_.access(transfer);
          const int from = state(transfer.source, i);
          const int to = state(transfer.target, j);
          if (measure == kCopyBytes)
            return from == to ? 0 : std::ceil(weight * static_cast<double>(access.view().bytes(to)));
          if (access.direct(to) == from) return 0.0;
          if (measure == kPenalty) return access.communicates(from, to) ? Formulation::kUnaskedCollective : 0;
          return measure == kTime ? weight * access.time(from, to) : access.bytes_made(from, to);
        },
        weight);
  }

  Term toll_term(const Transfer& transfer, const Formulation::Tolls& tolls) {
    return term(kToll, transfer.access, transfer.source, transfer.target, [&, this](int i, int j) {
      double toll = 0;
      formulation_.access(transfer).for_each_move(state(transfer.source, i), state(transfer.target, j),
                                                  [&](const Move& move) {
                                                    if (move.is_collective()) toll += tolls[move.axes].of_any;
                                                    if (connects_pairs(move.kind))
                                                      toll += tolls[move.axes].of_pairs;
                                                  });
      return toll;
    });
  }

  void add_transfer(const Transfer& transfer) {
    problem_.costs.push_back(prices_ != nullptr ? price_term(transfer) : pair_term(kTime, transfer));
    if (transfer.must_be_local) problem_.costs.push_back(pair_term(kPenalty, transfer));
    problem_.usages.push_back({pair_term(kBytesMade, transfer), transfer.job, transfer.job + 1});
    if (transfer.copy_end > transfer.job + 1)
      problem_.usages.push_back({pair_term(kCopyBytes, transfer), transfer.job + 1, transfer.copy_end});
  }

  const Formulation& formulation_;
  const Formulation::Prices* prices_;
  std::vector<std::vector<int>> lists_;
  std::vector<int> list_of_node_;
  HashMap<double, int> weight_ids_;
  HashMap<std::array<int, 7>, int> filler_ids_;
  std::vector<std::function<Table()>> fillers_;
  solver::Problem problem_;
};

}  // namespace

solver::Problem Formulation::problem(const Shortlists& shortlists, int threads, const Tolls& tolls,
                                     const Prices* prices) const {
  return DenseBuilder(*this, shortlists, prices).build(threads, tolls);
}

}  // namespace dtplan
