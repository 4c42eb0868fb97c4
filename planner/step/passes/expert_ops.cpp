#include "planner/step/passes/expert_ops.h"

#include <map>

#include "planner/base/hash.h"
#include "planner/ops/tracing/einsum.h"
#include "planner/ops/tracing/elementwise.h"
#include "planner/ops/tracing/reducing.h"

namespace dtplan::experts {
namespace {

template <class Write>
OperationPtr traced(const char* name, OpKind kind, const std::vector<TensorType>& operands,
                    std::vector<Argument> arguments, Write&& write) {
  Trace trace(operands);
  const Value result = write(trace.inputs());
  return std::make_shared<const Operation>(Operation{.name = name,
                                                     .arguments = std::move(arguments),
                                                     .body = trace.finish({result}),
                                                     .fallback_reason = "",
                                                     .traits = {kind}});
}

Argument of_experts(int64_t experts) { return {"num_experts", {experts}}; }

/// `leading`, and then the dims of `x` from `first` on.
Shape before_rest(Shape leading, Value x, int first) {
  leading.insert(leading.end(), x.shape().begin() + first, x.shape().end());
  return leading;
}

Value by_token_and_expert(Value rows, int64_t experts) {
  return reshape(rows, before_rest({rows.size(0) / experts, experts}, rows, 1));
}

Value as_rows(Value x) { return reshape(x, before_rest({x.size(0) * x.size(1)}, x, 2)); }

/// A matrix, with dims of size 1 after it up to `rank`.
Value padded_to(Value matrix, int rank) {
  Shape shape = matrix.shape();
  shape.resize(rank, 1);
  return reshape(matrix, shape);
}

Value as_choices(Value indices) {
  const Value matrix = reshape(indices, {indices.elements() / indices.size(-1), indices.size(-1)});
  Trace::keep_whole(matrix, 1);
  return matrix;
}

/// [tokens, choices, experts], in int64.
Value one_hot(Value choices, int64_t experts) {
  return cast(equal(unsqueeze(choices, 2), iota(experts)), DType::int64);
}

/// `x` broadcasts to [tokens, experts, ...].
Value where_chosen(Value hot, Value x) {
  return as_rows(where(padded_to(sum(hot, {1}) > 0, x.rank()), x, cast(0, x.dtype())));
}

bool has_rows(const TensorType& type, int64_t rows, int64_t experts) {
  const Shape& shape = type.shape;
  return !shape.empty() &&
         (shape[0] == rows || (shape.size() > 1 && shape[1] == experts && shape[0] * experts == rows));
}

}  // namespace

OperationPtr dispatch(const TensorType& x, const TensorType& indices, int64_t experts) {
  return traced("moe.dispatch.ragged", OpKind::dispatch, {x, indices}, {of_experts(experts)},
                [&](const std::vector<Value>& in) {
                  const Value choices = as_choices(in[1]), hot = one_hot(choices, experts);
                  if (in[0].size(0) == choices.size(0)) return where_chosen(hot, unsqueeze(in[0], 1));
                  const Value own = reshape(in[0], before_rest(choices.shape(), in[0], 1));
                  Trace::keep_whole(own, 1);
                  const Value choice = sum(hot * unsqueeze(iota(choices.size(1)), 1), {1});
                  return where_chosen(
                      hot, gather(own, addressing_along(own.rank(), 1), {padded_to(choice, own.rank())},
                                  before_rest(choice.shape(), own, 2)));
                });
}

OperationPtr combine(const TensorType& rows, const TensorType& indices, int64_t experts, bool sums) {
  return traced("moe.combine.ragged", OpKind::combine, {rows, indices},
                {of_experts(experts), {"sums", {sums}}}, [&](const std::vector<Value>& in) {
                  const Value choices = as_choices(in[1]), all = by_token_and_expert(in[0], experts);
                  const Value chosen =
                      gather(all, addressing_along(all.rank(), 1), {padded_to(choices, all.rank())},
                             before_rest(choices.shape(), all, 2));
                  return sums ? cast(sum(widen(chosen), {1}), rows.dtype) : as_rows(chosen);
                });
}

OperationPtr lookup(const TensorType& table, const TensorType& indices) {
  return traced("moe.lookup.ragged", OpKind::dispatch, {table, indices}, {of_experts(table.shape[0])},
                [&](const std::vector<Value>& in) {
                  return where_chosen(one_hot(as_choices(in[1]), table.shape[0]), unsqueeze(in[0], 0));
                });
}

OperationPtr sum_by_expert(const TensorType& rows, int64_t experts) {
  return traced("moe.sum.ragged", OpKind::combine, {rows}, {of_experts(experts)},
                [&](const std::vector<Value>& in) {
                  return cast(sum(widen(by_token_and_expert(in[0], experts)), {0}), rows.dtype);
                });
}

OperationPtr matmul(const TensorType& rows, const TensorType& weights, bool is_transposed) {
  const int64_t experts = weights.shape[0];
  return traced("moe.matmul.ragged", OpKind::expert_matmul, {rows, weights},
                {of_experts(experts), {"is_transposed", {is_transposed}}}, [&](const std::vector<Value>& in) {
                  return as_rows(einsum(is_transposed ? "tei,eoi->teo" : "tei,eio->teo",
                                        {by_token_and_expert(in[0], experts), in[1]}));
                });
}

OperationPtr outer(const TensorType& left, const TensorType& right, int64_t experts) {
  return traced("moe.outer.ragged", OpKind::combine, {left, right}, {of_experts(experts)},
                [&](const std::vector<Value>& in) {
                  return einsum("tea,teb->eab",
                                {by_token_and_expert(in[0], experts), by_token_and_expert(in[1], experts)});
                });
}

void mark_ragged(Graph& graph, double imbalance) {
  std::map<std::pair<OperationPtr, int64_t>, OperationPtr> marked;
  for (Node& node : graph.nodes) {
    const Body& body = node.body();
    const bool starts = node.is(OpKind::dispatch);
    const auto is_ragged = [&](int slot) {
      return body.reads[slot] && graph.tensors[node.inputs[slot]].type.is_ragged();
    };
    int first = 0;
    while (first < body.input_count() && !is_ragged(first)) ++first;
    if (first == body.input_count() && !starts) continue;

    TensorType like = starts ? body.result_type(0) : graph.tensors[node.inputs[first]].type;
    if (starts) {
      like.ragged = {static_cast<int>(*node.operation->arguments[0].value.as<int64_t>()),
                     static_cast<int>(body.equations[1].type.shape.back()), static_cast<float>(imbalance)};
    }
    const auto fits = [&](const TensorType& type) {
      return has_rows(type, like.shape[0], like.ragged.experts);
    };
    const bool ends = node.is(OpKind::combine);
    for (const TensorId output : node.outputs) {
      if (TensorType& type = graph.tensors[output].type; !ends && fits(type)) type.ragged = like.ragged;
    }
    node.operation =
        memoized(marked, {node.operation, like.ragged.choices * like.shape[0] + like.ragged.experts}, [&] {
          auto operation = std::make_shared<Operation>(*node.operation);
          std::vector<Equation>& equations = operation->body.equations;
          for (int value = 0; value < count(equations); ++value) {
            const bool is_dense =
                value < body.input_count() ? !is_ragged(value) : ends && value == body.results[0];
            if (!is_dense && fits(equations[value].type)) equations[value].type.ragged = like.ragged;
          }
          return operation;
        });
  }
}

}  // namespace dtplan::experts
