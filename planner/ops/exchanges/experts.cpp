#include <numeric>

#include "planner/ops/exchanges/families.h"
#include "planner/ops/exchanges/routing.h"

namespace dtplan {
namespace {

/// The sizes of a call whose `indices` are [groups..., tokens, choices].
struct Tokens {
  Tokens(Value indices, int64_t experts) : indices(indices), experts(experts) {
    require(indices.rank() >= 2 && !is_floating(indices.dtype()) && indices.dtype() != DType::boolean,
            "indices must be integers of shape [..., tokens, experts a token], not {}",
            to_string(indices.type()));
    require(experts >= 1, "there must be at least one expert, not {}", experts);
    leading.assign(indices.shape().begin(), indices.shape().end() - 2);
    groups = element_count(leading);
    tokens = indices.size(-2);
    choices = indices.size(-1);
    // The finest cut that tokens and experts have in common, so any mesh that can split both can split it.
    blocks = std::gcd(tokens, experts);
  }

  Shape with_leading(const Shape& rest) const {
    Shape shape = leading;
    shape.insert(shape.end(), rest.begin(), rest.end());
    return shape;
  }
  Shape by_block(const Shape& rest) const {
    Shape shape = {groups, blocks};
    shape.insert(shape.end(), rest.begin(), rest.end());
    return shape;
  }
  Routing routing(int64_t capacity) const {
    return {reshape(cast(indices, DType::int64), by_block({tokens / blocks * choices})), experts, capacity};
  }

  Value indices;
  int64_t experts;
  Shape leading;
  int64_t groups, tokens, choices, blocks;
};

Results dispatch(const Call& c) {
  const Value x = c["self"];
  const Tokens call(c["indices"], c.integer("num_experts"));
  const int64_t capacity = c.integer_or("capacity", call.tokens), width = x.size(-1);
  require(x.shape() == call.with_leading({call.tokens, width}),
          "tokens of shape {} do not suit indices of shape {}", to_string(x.shape()),
          to_string(call.indices.shape()));
  require(capacity >= 0, "capacity is {}; give the rows that an expert may take", capacity);
  const int64_t in_block = call.tokens / call.blocks;
  const Value copies = broadcast_to(reshape(x, call.by_block({in_block, 1, width})),
                                    call.by_block({in_block, call.choices, width}));
  const Routing routing = call.routing(capacity);
  const Value bins = routing.dispatch(reshape(copies, call.by_block({in_block * call.choices, width})));
  return {reshape(bins, call.with_leading({call.experts, capacity, width})),
          reshape(routing.demand(), call.with_leading({call.experts}))};
}

Value combine(const Call& c) {
  const Value bins = c["self"];
  require(bins.rank() >= 3, "the experts' rows must be [..., experts, capacity, width], not {}",
          to_string(bins.shape()));
  const Tokens call(c["indices"], bins.size(-3));
  const int64_t capacity = bins.size(-2), width = bins.size(-1);
  require(bins.shape() == call.with_leading({call.experts, capacity, width}),
          "experts' rows of shape {} do not suit indices of shape {}", to_string(bins.shape()),
          to_string(call.indices.shape()));
  const Value rows = call.routing(capacity).combine(
      reshape(bins, call.by_block({call.experts / call.blocks, capacity, width})));
  Value answers = widen(reshape(rows, call.with_leading({call.tokens, call.choices, width})));
  if (c.has("weights")) {
    require(c["weights"].shape() == call.indices.shape(),
            "weights of shape {} do not suit indices of shape {}", to_string(c["weights"].shape()),
            to_string(call.indices.shape()));
    answers = answers * unsqueeze(widen(c["weights"]), -1);
  }
  return cast(sum(answers, {-2}), bins.dtype());
}

}  // namespace

void define_experts(Registry& registry) {
  registry.define("moe::dispatch(Tensor self, Tensor indices, int num_experts, int? capacity)", dispatch);
  Definition combining{Signature::parse("moe::combine(Tensor self, Tensor indices, Tensor? weights)"),
                       combine};
  combining.example = {{6, 4, 5}, {12, 2}, {12, 2}};
  registry.define(std::move(combining));
}

}  // namespace dtplan
