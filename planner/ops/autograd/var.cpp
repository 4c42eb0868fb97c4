#include "planner/ops/autograd/var.h"

namespace dtplan {
namespace {

Attribute attribute_of(const Var& tensor) { return tensor ? Attribute{Slot{tensor.id}} : Attribute{}; }
Attribute attribute_of(int64_t integer) { return {integer}; }

template <class Items>
Attribute list_of(const Items& items) {
  Attribute::List list;
  for (const auto& item : items) list.push_back(attribute_of(item));
  return {list};
}

}  // namespace

Arg::Arg(const char* name, DType dtype) : Argument{name, {std::string(to_string(dtype))}} {}
Arg::Arg(const char* name, const Shape& integers) : Argument{name, list_of(integers)} {}
Arg::Arg(const char* name, const Var& tensor) : Argument{name, attribute_of(tensor)} {}
Arg::Arg(const char* name, const std::vector<Var>& tensors) : Argument{name, list_of(tensors)} {}

Shape Var::shape() const { return writer->graph().tensors[id].type.shape; }
DType Var::dtype() const { return writer->graph().tensors[id].type.dtype; }
int64_t Var::size(int dim) const { return shape()[dim < 0 ? dim + rank() : dim]; }

Var Var::call(const std::string& op, Args arguments) const { return call(op, std::move(arguments), 1)[0]; }

std::vector<Var> Var::call(const std::string& op, Args arguments, int results) const {
  arguments.emplace_back("self", *this);
  return writer->call(op, arguments, results);
}

Var Var::view(const Shape& shape) const {
  return shape == this->shape() ? *this : call("view", {{"size", shape}});
}

Var Var::to(DType dtype) const {
  return dtype == this->dtype() ? *this : call("_to_copy", {{"dtype", dtype}});
}

Var Var::widened() const { return dtype() == DType::float64 ? *this : to(DType::float32); }

Var Var::transpose(int first, int second) const {
  return call("transpose.int", {{"dim0", first}, {"dim1", second}});
}

Var Var::sum(const Shape& dims, bool keeps_dims) const {
  return call("sum.dim_IntList", {{"dim", dims}, {"keepdim", keeps_dims}});
}

Var Var::slice(int64_t start, int64_t end, int64_t step) const {
  return call("slice.Tensor", {{"dim", -1}, {"start", start}, {"end", end}, {"step", step}});
}

std::vector<Var> Var::split(const Shape& sizes) const {
  return call("split_with_sizes", {{"split_sizes", sizes}, {"dim", -1}}, count(sizes));
}

std::vector<Var> OpWriter::call(const std::string& op, const Args& arguments, int results) {
  add_node(op, {arguments.begin(), arguments.end()}, results);
  std::vector<Var> made;
  for (const TensorId output : graph().nodes.back().outputs) made.push_back({this, output});
  return made;
}

}  // namespace dtplan
