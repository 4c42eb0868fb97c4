#pragma once

#include <functional>
#include <vector>

#include "planner/ops/node_spec.h"
#include "planner/ops/tracing/strided.h"

namespace dtplan {

/// Functionalization, as in PyTorch: turns writes into new tensors, so that the graph stays in SSA form. A
/// write to a view is carried back to the tensor that owns the storage, and other views are taken again from
/// that when they are next read.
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

  /// The latest values of the storage that `owner` owns, in the shape that it was made with.
  TensorId contents_of(TensorId owner) const { return entries_[owner].latest; }
  /// Whether `tensor` owns storage that an op has written to.
  bool was_written(TensorId tensor) const {
    return tensor < count(entries_) && entries_[tensor].owner == tensor && entries_[tensor].writes > 0;
  }

  struct Storage {
    TensorId owner;
    Strided whole, view;           ///< The layouts of the owner, and of the tensor that was asked about.
    bool stops_gradients = false;  ///< Whether one of the views between the two does.
  };
  Storage storage_of(TensorId named);
  /// Takes a file's word for the layout of a tensor that owns its storage. A view's follows from that.
  void declare_layout(TensorId tensor, Strided layout);

  /// Takes note of the latest node's views and writes. `named` are its inputs before current() replaced them.
  void record(int index, const std::vector<TensorId>& named);

 private:
  /// What PyTorch would call one tensor object, under the id of its first version.
  struct Entry {
    TensorId object;  ///< The other fields are valid only in the object's own entry.
    TensorId latest;
    TensorId viewed = kNone;
    TensorId owner;
    int writes = 0;    ///< For an owner, those so far. For a view, the owner's when `latest` was taken.
    Strided layout{};  ///< Its strides are empty if it is contiguous.
  };
  void grow();
  NodeSpec view_again(TensorId object, TensorId source) const;
  /// Takes `object` and the views under it again if their storage was written to since, and returns its
  /// values.
  TensorId refreshed(TensorId object);
  void write(TensorId object, TensorId contents, Autograd autograd);
  Strided layout_of(TensorId object) const;
  void store_layout(TensorId object, Strided layout);
  void record_views(const Node& node, TensorId viewed);
  /// An elementwise op lays its result's dims out in the order of its first whole operand's.
  void inherit_layout(const Node& node, const std::vector<TensorId>& named);

  const Graph& graph_;
  AddNode add_node_;
  std::vector<Entry> entries_;
};

}  // namespace dtplan
