#pragma once

#include <cmath>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "planner/plan/device_memory.h"
#include "planner/problem/access.h"
#include "planner/solver/core/problem.h"

namespace dtplan {

/// For each node, some of its states, ascending. An empty list stands for all, and so does having no lists.
using Shortlists = std::vector<std::vector<int>>;

/// The search space as a graph of choices. It holds no tables: problem() makes those, for the states asked
/// for.
///
/// There is a node for each input, op and output. A tensor with several readers also gets holders: nodes that
/// pick a placement to keep it in, so that a move which serves several readers is made and charged once.
/// A time step is a job. A buffer lives to the end of the last job that reads it; inputs live throughout.
///
/// In a pipeline, the memory stands for that of the fullest rank. Whatever lasts the step counts at that
/// rank's share of it, and what forward passes save counts at its share of those, with the micro-batches in
/// flight. Like layers then stay alike in every stage, and are solved once. It is exact if they choose alike.
class Formulation {
 public:
  /// The big-M penalty for a collective that an explicit graph does not ask for. In nanoseconds it is hours,
  /// and sums of hundreds are still exact in a double.
  static constexpr double kUnaskedCollective = 1e13;

  struct ChoiceNode {
    int states;
    int kind;               ///< Nodes of one kind have the same states.
    int job;                ///< Where it first matters.
    int op = kNone;         ///< The graph's node, if it picks a strategy.
    TensorId held = kNone;  ///< The root, if it is a holder.
  };
  /// A node, seen as a choice of one tensor's placement.
  struct Port {
    int node = kNone;
    int list = kNone;  ///< Which list maps the node's states to indices in the tensor's route table.
  };
  /// The bringing of `tensor` into `target`'s placement, from its root in `source`'s.
  struct Transfer {
    Port source, target;
    TensorId tensor;
    int access;
    int job;
    bool must_be_local;
    /// If the placements differ, the result lives beside its source from after the job until this time step.
    int copy_end = 0;
    int runs = 1;  ///< In one step.
    bool is_background = false;
    double copies = 1;  ///< What that result's bytes are multiplied by.
  };
  /// A buffer in `port`'s placement, during time steps [begin, end).
  struct Holding {
    Port port;
    TensorId tensor;
    int begin, end;
    double copies = 1;

    double bytes(const SearchSpace& space, int state) const {
      return std::ceil(copies * static_cast<double>(space.routes(tensor).bytes(state)));
    }
  };

  /// `space` must outlive this. If `is_explicit`, a collective that the graph does not ask for costs more
  /// than any plan without one, and outputs may be left partial.
  explicit Formulation(SearchSpace& space, bool is_explicit = false, int threads = 1);

  SearchSpace& space() const { return space_; }
  int time_steps() const { return count(job_nodes_) + 1; }  // The last is after the step.
  const std::vector<ChoiceNode>& nodes() const { return nodes_; }
  /// By job, and within one in the order in which they are made.
  const std::vector<Transfer>& transfers() const { return transfers_; }
  std::span<const Transfer> transfers(int job) const;
  const std::vector<Holding>& holdings() const { return holdings_; }
  const Access& access(const Transfer& transfer) const { return *accesses_[transfer.access]; }
  /// How often the graph's node `op` runs in one step; an output's job, which has kNone, runs once.
  int runs(int op) const;
  /// What a transfer's time is multiplied by in the objective.
  double weight(const Transfer& transfer) const {
    return transfer.runs * (transfer.is_background ? background_weight_ : 1);
  }
  /// See ShardedStep::background_weight. It starts as 1.
  void set_background_weight(double weight) { background_weight_ = weight; }
  /// Keeps room for the optimizer's state throughout.
  void reserve(const OutsideState& state);
  /// What all runs of the graph's node `op` cost under one of its strategies.
  double op_cost(int op, int strategy) const;

  const std::vector<int>& states(const Port& port) const { return lists_[port.list]; }
  int state(const Port& port, const solver::Choice& choice) const { return states(port)[choice[port.node]]; }
  const Port& input_port(int input) const { return input_ports_[input]; }
  /// The holder of an input that has several readers; its node is kNone for any other.
  const Port& input_holder(int input) const { return input_holders_[input]; }
  const Port& output_port(int output) const { return output_ports_[output]; }
  int op_node(int job) const { return job_nodes_[job]; }

  /// What a collective is charged on top of its time, and what more if it connects pairs of ranks.
  struct Toll {
    double of_any = 0, of_pairs = 0;
  };
  /// By AxisSet.
  using Tolls = std::vector<Toll>;

  /// Another objective than the usual one, over the same routes.
  struct Prices {
    /// The period of the step that a job's op is in, or one of its transfers.
    std::function<int(int job, TensorId moved)> period;
    std::function<double(int period)> of_compute;  ///< What an op's time is multiplied by.
    std::function<double(int period, bool is_activation, const RouteTree::Leg&)> of_move;
  };

  /// The dense problem over the states listed, which it numbers from 0. With tolls, its last costs are those
  /// of each transfer's.
  solver::Problem problem(const Shortlists& shortlists = {}, int threads = 1, const Tolls& tolls = {},
                          const Prices* prices = nullptr) const;

 private:
  using Uses = std::span<const OpOrder::Use>;

  Port port(int node, const std::vector<int>& states);
  Port new_port(TensorId tensor, const std::vector<int>& states, int job);
  Port operand_port(int job, int operand);
  Port new_holder(TensorId root, int job);
  void add_input_node(int input, const std::vector<TensorId>& gradients);
  void add_output_node(int output, int job);
  void add_job_node(int job);
  void connect_input(int input);
  void connect_result(TensorId root, int job, Port origin);
  void serve(Port holder, Uses uses);
  void serve_together(Port source, TensorId root, Uses uses);
  bool outlives_microbatch(TensorId root) const;
  /// A holder that lives beside its source while `uses` last.
  Port add_side_holder(Port source, TensorId root, Uses uses);
  void add_transfer(Port source, Port target, TensorId tensor, int job);
  void add_holding(Port port, TensorId tensor, int begin, int end);
  void scale_to_fullest_rank();
  int access_id(TensorId tensor);
  int kind_id(int subject, int list);

  SearchSpace& space_;
  bool is_explicit_;
  double background_weight_ = 1;
  double lasting_share_ = 1;
  std::vector<ChoiceNode> nodes_;
  std::vector<Transfer> transfers_;
  std::vector<Holding> holdings_;
  std::deque<std::vector<int>> lists_;
  HashMap<std::vector<int>, int> list_ids_, access_ids_;
  HashMap<std::vector<int>, std::vector<int>> arrival_states_;
  HashMap<std::array<int, 2>, int> kind_ids_, known_lists_;
  std::vector<int> access_of_tensor_;
  std::vector<TensorId> accessed_;
  std::vector<std::unique_ptr<Access>> accesses_;
  std::vector<Port> input_ports_, input_holders_, output_ports_;
  std::vector<int> job_nodes_;
};

}  // namespace dtplan
