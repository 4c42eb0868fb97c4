#pragma once

#include <deque>
#include <span>
#include <vector>

#include "planner/plan/access.h"
#include "planner/solver/problem.h"

namespace dtplan {

/// The search space as a solver problem, with what is needed to read a choice back.
///
/// There is a node for each input, op and output. A tensor with several readers also gets holders: nodes that
/// pick a placement to keep it in, so that a move which serves several readers is made and charged once.
/// A moment is a stage. A buffer lives to the end of the last stage that reads it; inputs live throughout.
class Formulation {
 public:
  static constexpr double kUnaskedCollective = 1e13;

  /// A solver node, seen as a choice of one tensor's placement.
  struct Port {
    int node = kNone;
    int list = kNone;  ///< Which list maps the node's states to indices in the tensor's route table.
  };
  /// The bringing of `tensor` into `target`'s placement, from its root in `source`'s.
  struct Transfer {
    Port source, target;
    TensorId tensor;
    const Access* access;
  };

  /// `space` must outlive this. If `is_explicit`, a collective that the graph does not ask for costs more
  /// than any plan without one, and outputs may be left partial.
  explicit Formulation(SearchSpace& space, bool is_explicit = false);

  SearchSpace& space() const { return space_; }
  const solver::Problem& problem() const { return problem_; }
  const std::vector<int>& states(const Port& port) const { return lists_[port.list]; }
  int state(const Port& port, const solver::Choice& choice) const { return states(port)[choice[port.node]]; }

  const Port& input_port(int input) const { return input_ports_[input]; }
  /// The holder of an input that has several readers; its node is kNone for any other.
  const Port& input_holder(int input) const { return input_holders_[input]; }
  const Port& output_port(int output) const { return output_ports_[output]; }
  int op_node(int stage) const { return stage_nodes_[stage]; }
  /// In the order in which they are made.
  const std::vector<Transfer>& transfers(int stage) const { return transfers_[stage]; }

 private:
  enum class Measure : int { time, bytes_made, copy_bytes, own_bytes, penalty };
  using Uses = std::span<const Schedule::Use>;

  Port port(int node, const std::vector<int>& states);
  Port new_port(const std::vector<int>& states);
  Port operand_port(int stage, int operand);
  Port new_holder(TensorId root);
  void add_input_node(int input);
  void add_output_node(int output);
  void add_stage_node(int stage);
  void connect_input(int input);
  void connect_result(TensorId root, int stage, Port origin);
  void serve(Port holder, Uses uses);
  /// A holder that lives beside its source while `uses` last.
  Port add_side_holder(Port source, TensorId root, Uses uses);
  void add_transfer(Port source, Port target, TensorId tensor, int stage);
  void add_own_usage(Port port, TensorId tensor, int begin, int end);
  void add_usage(const solver::Term& bytes, int begin, int end);
  int access_id(TensorId tensor);
  solver::Term pair_term(Measure measure, Port source, Port target, TensorId tensor);

  SearchSpace& space_;
  bool is_explicit_;
  solver::Problem problem_;
  std::deque<std::vector<int>> lists_;
  HashMap<std::vector<int>, int> list_ids_, access_ids_;
  std::vector<int> access_of_tensor_;
  std::deque<Access> accesses_;
  HashMap<std::array<int, 4>, int> table_ids_;
  std::vector<Port> input_ports_, input_holders_, output_ports_;
  std::vector<int> stage_nodes_;
  std::vector<std::vector<Transfer>> transfers_;
};

}  // namespace dtplan
