#pragma once

#include "planner/ops/tracing/value.h"

/// Making values, and rearranging their elements. Dims may count from the end.
namespace dtplan {

using Dims = std::vector<int64_t>;

Value full(const Shape& shape, Value fill, DType dtype);
/// The int64 vector 0 .. size - 1.
Value iota(int64_t size);
/// Each element's index along `dim`, with size 1 in the other dims of `shape`.
Value iota_along(const Shape& shape, int64_t dim);
/// Float64 values in (0, 1), the same on every mesh.
Value uniform(const Shape& shape);
/// The same, from the stream that the int64 scalar `key` names, so that another op can draw them again.
Value uniform(const Shape& shape, Value key);

/// One size may be -1.
Value reshape(Value x, Shape shape);
Value permute(Value x, const Dims& order);
Value transpose(Value x, int64_t a, int64_t b);
Value move_dim(Value x, int64_t from, int64_t to);
/// Replaces one dim by several, of which one may be -1.
Value unflatten(Value x, int64_t dim, const Shape& sizes);
Value unsqueeze(Value x, int64_t dim);
/// Drops those of `dims` that have size 1.
Value squeeze(Value x, const Dims& dims);
/// Adds dims of size 1 in front until `x` has `rank` dims.
Value with_rank(Value x, int rank);
Value broadcast_to(Value x, const Shape& shape);

/// Python's x[start:end:step] along `dim`, with a positive step.
Value slice(Value x, int64_t dim, int64_t start, int64_t end, int64_t step = 1);
/// `base` with `part` in place of the elements from `start` on, `step` apart, along `dim`.
Value with_slice(Value base, int dim, int64_t start, int64_t step, Value part);
Value flip(Value x, int64_t dim);
Value select(Value x, int64_t dim, int64_t index);
/// Promotes the parts to one dtype.
Value concat(const std::vector<Value>& parts, int64_t dim);
/// Negative amounts cut elements off.
Value pad(Value x, int64_t dim, int64_t before, int64_t after, Value fill);

/// See prim::Gather. The indices may have fewer dims than `shape`, and any integer dtype.
Value gather(Value table, const std::vector<int>& addressing, const std::vector<Value>& indices,
             const Shape& shape);
/// Result dims [dim, dim + index.rank()) take the place of `dim`.
Value take_along(Value table, int64_t dim, Value index);
/// As torch.gather, for an index that has the table's sizes in the other dims.
Value pick_along(Value table, int64_t dim, Value index);
/// The same values. If `dim` is sharded, they are exchanged here, and what follows sees all of it.
Value from_all_shards(Value x, int64_t dim);
/// How many equal blocks of at least `least_length` to cut a dim into, so that most meshes can share them
/// out.
int64_t block_count(int64_t size, int64_t least_length);
/// See prim::Scatter: overwrites places of `table`.
Value scatter(Value table, const std::vector<int>& addressing, const std::vector<Value>& indices,
              Value updates);
/// See prim::Scatter: a table of `shape` that holds the updates combined, and the identity elsewhere.
Value scatter_combined(const Shape& shape, const std::vector<int>& addressing,
                       const std::vector<Value>& indices, Value updates, Reduction combine);
/// The addressing of torch.gather and torch.scatter: `dim` is indexed, and the others run along themselves.
std::vector<int> addressing_along(int rank, int dim);

Dims inverse_order(const std::vector<int>& order);
/// 0 .. rank - 1
Dims all_dims(int rank);
/// The dims in [0, rank), ascending; throws if one is repeated.
std::vector<int> wrap_dims(const Dims& dims, int rank);

}  // namespace dtplan
