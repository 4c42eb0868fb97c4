#include "planner/cost/kernel_time.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace dtplan {
namespace {

double flops_per_ns(const Gpu& gpu, int width) {
  if (width > 2) return 1e3 * (width == 4 ? gpu.float32_tflops : gpu.float64_tflops);
  return 1e3 * (width == 1 ? gpu.float8_tflops : gpu.half_tflops);
}

/// The bytes of precision in each element of a value. Bodies widen their operands before they multiply, which
/// tensor cores do for free, so this looks through to what was widened. 0 for constants.
std::vector<int> significant_widths(const Body& body) {
  std::vector<int> widths;
  for (const Equation& equation : body.equations) {
    const bool looks_up = equation.as<prim::Gather>() != nullptr || equation.as<prim::Scatter>() != nullptr ||
                          equation.as<prim::Route>() != nullptr;
    const int own = size_of(equation.type.dtype);
    int widest = equation.as<prim::Input>() != nullptr ? own : 0;
    for (const int operand : equation.operands) {
      if (is_floating(body.equations[operand].type.dtype) == is_floating(equation.type.dtype))
        widest = std::max(widest, widths[operand]);
      if (looks_up) break;
    }
    widths.push_back(std::min(own, widest));
  }
  return widths;
}

int operand_width(const Equation& equation, const std::vector<int>& widths) {
  int width = 0;
  for (const int operand : equation.operands) width = std::max(width, widths[operand]);
  return width == 0 ? size_of(equation.type.dtype) : width;
}

/// Of a LAPACK routine or a user's kernel.
double other_flops(const Equation& equation, const std::vector<Shape>& local) {
  if (equation.as<prim::Linalg>() != nullptr) {
    return 2 * static_cast<double>(element_count(local[equation.operands.back()])) *
           static_cast<double>(local[equation.operands[0]].back());
  }
  const auto* custom = equation.as<prim::Custom>();
  if (custom == nullptr || custom->result > 0) return 0;
  std::map<int, int64_t> sizes;
  for (size_t operand = 0; operand < equation.operands.size(); ++operand) {
    const std::vector<int>& labels = custom->kernel->inputs[operand];
    for (size_t dim = 0; dim < labels.size(); ++dim)
      sizes[labels[dim]] = std::max(sizes[labels[dim]], local[equation.operands[operand]][dim]);
  }
  double flops = custom->kernel->flops;
  for (const auto& [label, size] : sizes) flops *= static_cast<double>(size);
  return flops;
}

/// `scores` is the matmul of the queries and the keys, and `flops` are those of all the contractions.
double attention_ns(const Gpu& gpu, const Matmul& scores, double flops, double touched, int width) {
  // Starting and finishing a row, and the masked half of its diagonal block, cost as much as this many keys.
  constexpr double kIdleKeys = 200;
  if (flops == 0) return 0;
  return flops * (touched + kIdleKeys / scores.columns) / (flops_per_ns(gpu, width) * gpu.attention_share);
}

struct Fp8Cost {
  double cast_bytes;  ///< What making an operand's element reads and writes.
  double rate;        ///< Of the matmul, against one with a scale for each tensor.
};

/// A cast reads two bytes, and writes the value and its transpose. Each tensor goes into two matmuls, so that
/// is two bytes for each. A scale from the tensor's own maximum reads it once more, and scales by row are
/// found for each direction apart. Finer scales slow the matmul.
Fp8Cost fp8_cost(Fp8 recipe) {
  constexpr std::array<Fp8Cost, 6> kCosts = {{{0, 1}, {2, 1}, {3, 1}, {5, 0.9}, {3, 0.8}, {3, 0.93}}};
  return kCosts[static_cast<size_t>(recipe)];
}

/// Starting a tile and storing it take as long as this much more depth.
double idle_depth_of(const Matmul& matmul, int width) {
  constexpr double kOfOneByte = 256;
  return std::min(matmul.depth, kOfOneByte / (width * width));
}

/// As if its tiles filled every wave.
double ideal_matmul_ns(const Gpu& gpu, const Matmul& matmul, int width) {
  return 2 * matmul.batch * matmul.rows * matmul.columns * (matmul.depth + idle_depth_of(matmul, width)) /
         flops_per_ns(gpu, width);
}

double arithmetic_ns(const Gpu& gpu, const Body& body, const std::vector<Shape>& local,
                     decltype(matmul_ns)* time_of, double own_rows) {
  if (!body.contains<prim::Contract>() && !body.contains<prim::Linalg>() && !body.contains<prim::Custom>())
    return 0;
  const std::vector<int> widths = significant_widths(body);
  std::optional<std::pair<Matmul, int>> scores;
  double attention_flops = 0;
  double time = 0;
  for (const Equation& equation : body.equations) {
    const auto* contract = equation.as<prim::Contract>();
    const int width = operand_width(equation, widths);
    if (contract == nullptr) {
      time += other_flops(equation, local) / flops_per_ns(gpu, width);
      continue;
    }
    const Matmul matmul = matmul_of(*contract, local[equation.operands[0]], local[equation.operands[1]]);
    if (body.is_attention) {
      if (!scores) scores = {matmul, width};
      attention_flops += matmul.flops();
    } else {
      time += time_of(gpu, matmul, body.fp8 != Fp8::none ? 1 : width) / fp8_cost(body.fp8).rate *
              body.dense_share;
    }
  }
  if (!scores) return time;
  const double touched = touched_share(body, scores->first.columns, own_rows);
  return time + attention_ns(gpu, scores->first, attention_flops, touched, scores->second);
}

/// The bytes that a fused kernel reads and writes: its inputs and results, but of a table only what it looks
/// up.
double traffic(const Body& body, const std::vector<Shape>& local) {
  const auto bytes = [&](int value) {
    return static_cast<double>(element_count(local[value])) * size_of(body.equations[value].type.dtype);
  };
  std::vector<double> read(body.input_count());
  for (int value = 0; value < count(body.equations); ++value) {
    const Equation& equation = body.equations[value];
    for (int operand = 0; operand < count(equation.operands); ++operand) {
      const int source = equation.operands[operand];
      const bool picks =
          operand == 0 && (equation.as<prim::Gather>() != nullptr || equation.as<prim::Slice>() != nullptr);
      if (source < count(read)) read[source] += bytes(picks ? value : source);
    }
  }
  double total = 0;
  // A grouped matmul reads only the groups that have rows, each of which falls in any group alike.
  if (body.dense_share < 1 && read.size() > 1 && local[0].size() == 2 && local[1].size() == 3)
    read[1] = bytes(1) * (1 - std::pow(1 - body.dense_share, static_cast<double>(local[0][0])));
  for (int slot = 0; slot < count(read); ++slot) total += std::min(read[slot], bytes(slot));
  for (const int result : body.results) total += bytes(result);
  return total;
}

}  // namespace

Matmul matmul_of(const prim::Contract& contract, const Shape& lhs, const Shape& rhs) {
  const auto has = [](const std::vector<int>& labels, int label) {
    return std::ranges::count(labels, label) > 0;
  };
  Matmul matmul;
  for (int dim = 0; dim < count(lhs); ++dim) {
    const int label = contract.lhs[dim];
    double& shared = has(contract.result, label) ? matmul.batch : matmul.depth;
    (has(contract.rhs, label) ? shared : matmul.rows) *= static_cast<double>(lhs[dim]);
  }
  for (int dim = 0; dim < count(rhs); ++dim) {
    if (!has(contract.lhs, contract.rhs[dim])) matmul.columns *= static_cast<double>(rhs[dim]);
  }
  return matmul;
}

double touched_share(const Body& body, double keys, double own_rows) {
  // Positions are shares of the keys, and areas shares of the whole square of scores.
  const auto length = [&](int64_t limit) {
    return limit == 0 ? 1 : std::min(1.0, static_cast<double>(limit) / std::max(1.0, keys));
  };
  const double window = length(body.window);
  const double chunk = length(body.chunk);
  const double last_chunk = std::fmod(1.0, chunk);
  const double in_chunks = (1 - last_chunk) * chunk + last_chunk * last_chunk;
  if (!body.causal_rows) return body.dense_share * std::min(window * (2 - window), in_chunks);
  const double in_window_before = std::min(window, 1 - own_rows);
  const double corner =
      (window - in_window_before) * (window - in_window_before) / 2;  // It is cut off the band.
  const double by_window = own_rows > 0 ? window - corner / own_rows : window;
  const double by_chunk = own_rows < chunk ? chunk - own_rows / 2 : in_chunks / 2;
  return body.dense_share * std::min(body.window == 0 ? 1 : by_window, by_chunk);
}

double matmul_ns(const Gpu& gpu, const Matmul& matmul, int width) {
  struct Tile {
    double rows, columns;
    double rate;  ///< A smaller tile reads more for each multiplication.
  };
  constexpr std::array<Tile, 6> kTiles = {
      {{256, 128, 1}, {128, 256, 1}, {128, 128, 0.92}, {128, 64, 0.75}, {64, 128, 0.75}, {64, 64, 0.55}}};
  constexpr double kMinSplit = 512;  // Of the depth, where too few tiles are split along it.
  if (matmul.flops() == 0) return 0;
  const double processors = gpu.multiprocessors;
  const double idle_depth = idle_depth_of(matmul, width);
  double least = std::numeric_limits<double>::infinity();
  for (const Tile& tile : kTiles) {
    const double tiles =
        matmul.batch * std::ceil(matmul.rows / tile.rows) * std::ceil(matmul.columns / tile.columns);
    const double splits = std::max(1.0, std::floor(std::min(processors / tiles, matmul.depth / kMinSplit)));
    const double area = std::min(tile.rows, matmul.rows) * std::min(tile.columns, matmul.columns);
    least = std::min(least,
                     std::ceil(tiles / processors) * area * (matmul.depth / splits + idle_depth) / tile.rate);
  }
  return 2 * least * processors / flops_per_ns(gpu, width);
}

double kernel_ns(const Gpu& gpu, double arithmetic_ns, double bytes) {
  return gpu.launch_us * 1e3 + std::max(arithmetic_ns, bytes / gpu.memory_gb_per_s);
}

double kernel_ns(const Gpu& gpu, const Body& body, const std::vector<Shape>& local, double own_rows) {
  double time = kernel_ns(gpu, arithmetic_ns(gpu, body, local, matmul_ns, own_rows), traffic(body, local));
  if (body.is_attention) time += 1e3 * gpu.attention_start_us;
  for (int slot = 0; slot < body.input_count() && body.fp8 != Fp8::none; ++slot) {
    if (body.reads[slot] && local[slot].size() > 1 && slot != body.cast_slot)
      time +=
          kernel_ns(gpu, 0, fp8_cost(body.fp8).cast_bytes * static_cast<double>(element_count(local[slot])));
  }
  return time;
}

double least_kernel_ns(const Gpu& gpu, const Body& body) {
  std::vector<Shape> whole;
  for (const Equation& equation : body.equations) whole.push_back(equation.type.shape);
  return std::max(arithmetic_ns(gpu, body, whole, ideal_matmul_ns, 1),
                  traffic(body, whole) / gpu.memory_gb_per_s);
}

}  // namespace dtplan
