#pragma once

#include <functional>
#include <vector>

#include "planner/ops/node_spec.h"

namespace dtplan {

/// Turns writes into new tensors, so that the graph stays one in which each tensor is made once.
/// A write to a view is carried back to the tensor that owns the storage, and other views are taken again
/// from that when they are next read.
class Aliases {
 public:
  /// Adds a pure node under fresh result names, and returns its index.
  using AddNode = std::function<int(NodeSpec)>;

  /// `graph` must outlive this.
  Aliases(const Graph& graph, AddNode add_node) : graph_(graph), add_node_(std::move(add_node)) {}

  /// The tensor that holds the values which `named` stands for now.
  TensorId current(TensorId named);
  /// The first tensor of which `tensor` is a later version, or `tensor` itself.
  TensorId original(TensorId tensor) const {
    return tensor < count(entries_) ? entries_[tensor].object : tensor;
  }

  /// Takes note of the latest node's views and writes. `named` are its inputs before current() replaced them.
  void record(int node, const std::vector<TensorId>& named);

 private:
  /// What PyTorch would call one tensor object, under the id of its first version.
  struct Entry {
    TensorId object;  ///< The other fields are valid only in the object's own entry.
    TensorId latest;
    TensorId viewed = kNone;
    TensorId owner;
    int writes = 0;   ///< For an owner, those so far. For a view, the owner's when `latest` was taken.
    Shape strides{};  ///< Empty if contiguous.
  };
  void grow();
  NodeSpec view_again(TensorId object, TensorId source) const;
  void write(TensorId object, TensorId contents);

  const Graph& graph_;
  AddNode add_node_;
  std::vector<Entry> entries_;
};

}  // namespace dtplan
