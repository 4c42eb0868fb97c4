#include "planner/cost/calibration.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "planner/base/arithmetic.h"
#include "planner/base/text.h"
#include "planner/cost/cluster_figures.h"

namespace dtplan {
namespace {

using Residuals = std::function<std::vector<double>(const std::vector<double>&)>;

using Vector = std::vector<double>;
using Matrix = std::vector<Vector>;

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// Gauss-Jordan elimination, which needs no pivoting on a positive definite matrix. The last column is the
/// right-hand side.
Vector solve(Matrix system) {
  const int size = count(system);
  for (int pivot = 0; pivot < size; ++pivot) {
    for (int row = 0; row < size; ++row) {
      const double factor = row == pivot ? 0 : system[row][pivot] / system[pivot][pivot];
      for (int column = pivot; column <= size; ++column)
        system[row][column] -= factor * system[pivot][column];
    }
  }
  Vector solution(size);
  for (int row = 0; row < size; ++row) solution[row] = system[row][size] / system[row][row];
  return solution;
}

Matrix normal_equations(const Residuals& residuals, const std::vector<int>& free, const Vector& point,
                        const Vector& here) {
  // The step of the forward differences: small beside entries of order 1, and large beside rounding error.
  constexpr double kNudge = 1e-5;
  Matrix slopes;
  for (const int index : free) {
    Vector nudged = point;
    nudged[index] += kNudge;
    Vector& slope = slopes.emplace_back(residuals(nudged));
    for (int row = 0; row < count(slope); ++row) slope[row] = (slope[row] - here[row]) / kNudge;
  }
  Matrix system(free.size());
  for (int row = 0; row < count(free); ++row) {
    for (const Vector& slope : slopes) system[row].push_back(dot(slopes[row], slope));
    system[row].push_back(-dot(slopes[row], here));
  }
  return system;
}

/// Moves the `free` entries of `point` downhill on the sum of the residuals' squares, by Levenberg and
/// Marquardt's method, and returns that sum. Meant for a few dozen entries, each of order 1.
double minimise_squares(const Residuals& residuals, const std::vector<int>& free, Vector& point) {
  // Guards: the fit ends when a round gains under `kMinGain` of the sum, or when no damping finds a way down.
  constexpr int kRounds = 40;
  constexpr double kMaxDamping = 1e6;
  constexpr double kMinGain = 1e-5;
  Vector here = residuals(point);
  double damping = 1e-2;
  for (int round = 0; round < kRounds && damping < kMaxDamping; ++round) {
    const Matrix system = normal_equations(residuals, free, point, here);
    const double before = dot(here, here);
    while (damping < kMaxDamping) {
      Matrix damped = system;
      for (int row = 0; row < count(free); ++row) damped[row][row] += damping;
      const Vector step = solve(std::move(damped));
      Vector trial = point;
      for (int row = 0; row < count(free); ++row) trial[free[row]] += std::clamp(step[row], -1.0, 1.0);
      if (Vector there = residuals(trial); dot(there, there) < before) {
        point = std::move(trial);
        here = std::move(there);
        damping /= 4;
        break;
      }
      damping *= 4;
    }
    if (dot(here, here) > before * (1 - kMinGain)) break;
  }
  return dot(here, here);
}

/// A figure that the fit may scale.
struct Knob {
  double* value;
  /// The error that one row would have to lose to justify scaling it by e. The figures that differ most
  /// between clusters are the loosest, so they take up whatever several figures could explain.
  double stiffness;
  double least;
  bool is_main;
};

/// Stiffnesses: for the rates and latencies that differ most between clusters, for the protocols' tuning, and
/// for what NCCL fixes.
constexpr double kLoose = 0.03;
constexpr double kMiddling = 0.1;
constexpr double kStiff = 0.35;

std::vector<Knob> knobs_of(Cluster& cluster) {
  Gpu& gpu = cluster.gpu;
  std::vector<Knob> knobs = {{&cluster.collective_launch_us, kStiff, 0, false},
                             {&cluster.host.enqueue_us, kLoose, 0, true}};
  for (double* rate :
       {&gpu.memory_gb_per_s, &gpu.half_tflops, &gpu.float8_tflops, &gpu.float32_tflops, &gpu.float64_tflops})
    knobs.push_back({rate, kLoose, kMinRate, true});
  for (NetworkLevel& level : cluster.levels) {
    const bool is_in_node = &level == &cluster.levels.front();
    knobs.push_back({&level.gb_per_s, is_in_node ? kMiddling : kLoose, kMinRate, true});
    knobs.push_back({&level.hop_us, is_in_node ? kStiff : kLoose, 0, !is_in_node});
    for (const Figure<LinkTuning>& figure : kTuningFigures) {
      const bool is_of_protocol = figure.name.starts_with("ll") || figure.name.ends_with("_hop") ||
                                  figure.member == &LinkTuning::ramp_us;
      const bool is_of_shape =
          figure.member == &LinkTuning::tree_hop || figure.member == &LinkTuning::inner_hop;
      knobs.push_back({&(level.tuning.*figure.member), is_of_protocol && !is_of_shape ? kMiddling : kStiff,
                       figure.least, false});
    }
  }
  return knobs;
}

/// The residual whose square is the pseudo-Huber loss of the log error: quadratic within the noise of a
/// timing, and linear beyond it, so that a stray row has little pull.
double softened(double predicted, double measured) {
  constexpr double kNoise = 0.03;
  const double error = std::log(std::max(predicted, 1e-3) / measured);
  return std::copysign(std::sqrt(2 * kNoise * (std::hypot(error, kNoise) - kNoise)), error);
}

/// A point holds the logarithm of each knob's scale.
class Fit {
 public:
  Fit(const Cluster& start, const Measurements& measurements) : start_(start), measurements_(measurements) {}

  Cluster run() const {
    Cluster scratch = start_;
    const std::vector<Knob> knobs = knobs_of(scratch);
    const double* hidden = hides_network_rate(measurements_, start_) ? &scratch.levels[1].gb_per_s : nullptr;
    std::vector<int> main;
    std::vector<int> all;
    for (int index = 0; index < count(knobs); ++index) {
      if (*knobs[index].value == 0 || knobs[index].value == hidden) continue;
      all.push_back(index);
      if (knobs[index].is_main) main.push_back(index);
    }
    const Residuals residuals = [this](const std::vector<double>& point) { return residuals_at(point); };
    std::vector<double> best(knobs.size());
    minimise_squares(residuals, main, best);
    double least = minimise_squares(residuals, all, best);
    // A method that is nowhere the quickest gives no slope to follow, so each figure also gets a push.
    for (const int index : all) {
      for (const double push : {-1.0, 1.0}) {
        std::vector<double> trial = best;
        trial[index] += push;
        if (!changes_predictions(best, trial)) continue;
        if (const double sum = minimise_squares(residuals, all, trial); sum < least * kWorthwhile) {
          least = sum;
          best = std::move(trial);
        }
      }
    }
    return rounded(cluster_at(best));
  }

 private:
  /// A restart must gain 2%, or it would trade a figure far from its start for a fit that is no better.
  static constexpr double kWorthwhile = 0.98;

  Cluster cluster_at(const std::vector<double>& point) const {
    Cluster cluster = start_;
    const std::vector<Knob> knobs = knobs_of(cluster);
    for (int index = 0; index < count(knobs); ++index)
      *knobs[index].value = std::max(knobs[index].least, *knobs[index].value * std::exp(point[index]));
    return cluster;
  }

  std::vector<double> errors_of(const Cluster& cluster) const {
    std::vector<double> errors;
    for (const MeasuredSweep& sweep : measurements_.sweeps) {
      const std::vector<CollectiveModel::Estimate> estimates = predict(sweep, cluster);
      for (int row = 0; row < count(sweep.rows); ++row) {
        if (sweep.rows[row].bytes > 0)
          errors.push_back(softened(estimates[row].microseconds, sweep.rows[row].microseconds));
      }
    }
    for (const MeasuredKernel& kernel : measurements_.kernels)
      errors.push_back(softened(predict(kernel, cluster.gpu), kernel.microseconds));
    return errors;
  }

  std::vector<double> residuals_at(const std::vector<double>& point) const {
    Cluster cluster = cluster_at(point);
    std::vector<double> residuals = errors_of(cluster);
    const std::vector<Knob> knobs = knobs_of(cluster);
    for (int index = 0; index < count(knobs); ++index)
      residuals.push_back(knobs[index].stiffness * point[index]);
    return residuals;
  }

  bool changes_predictions(const std::vector<double>& from, const std::vector<double>& to) const {
    return errors_of(cluster_at(from)) != errors_of(cluster_at(to));
  }

  /// To four digits, for a file that people read.
  static Cluster rounded(Cluster cluster) {
    for (const Knob& knob : knobs_of(cluster))
      *knob.value = parse_real(fmt::format("{:.4g}", *knob.value)).value_or(*knob.value);
    return cluster;
  }

  const Cluster& start_;
  const Measurements& measurements_;
};

}  // namespace

int nodes_of(const MeasuredSweep& sweep, const Cluster& cluster) {
  return sweep.nodes > 0 ? sweep.nodes : static_cast<int>(ceil_div(sweep.ranks, cluster.host.gpus));
}

std::vector<CollectiveModel::Estimate> predict(const MeasuredSweep& sweep, const Cluster& cluster) {
  // An all-to-all is a send and a receive for each peer, and each such pair takes this share of an enqueue.
  constexpr double kPeerShare = 0.25;
  const CollectiveModel model(cluster, spread_of(sweep.ranks, nodes_of(sweep, cluster), cluster));
  const double enqueues =
      sweep.gpus_per_thread * (1 + (sweep.kind == MoveKind::all_to_all ? kPeerShare * (sweep.ranks - 1) : 0));
  const double least_us =
      sweep.gpus_per_thread == 1 ? 0 : cluster.collective_launch_us + enqueues * cluster.host.enqueue_us;
  std::vector<CollectiveModel::Estimate> estimates;
  estimates.reserve(sweep.rows.size());
  for (const MeasuredSweep::Row& row : sweep.rows) {
    CollectiveModel::Estimate& estimate =
        estimates.emplace_back(model.estimate(sweep.kind, static_cast<double>(row.bytes)));
    estimate.microseconds = std::max(estimate.microseconds, least_us);
  }
  return estimates;
}

double predict(const MeasuredKernel& kernel, const Gpu& gpu) {
  // A benchmark's kernels are short bursts.
  const double speedup = kernel.width <= 2 ? gpu.burst_speedup : 1;
  return kernel_ns(gpu, kernel.product ? matmul_ns(gpu, *kernel.product, kernel.width) / speedup : 0,
                   kernel.bytes) /
         1e3;
}

bool hides_network_rate(const Measurements& measurements, const Cluster& cluster) {
  // A time this far from the prediction is beyond the model's usual error, so the network does show in it.
  constexpr double kClearlySlower = 1.15;
  bool crosses = false;
  for (const MeasuredSweep& sweep : measurements.sweeps) {
    const int domains = spread_of(sweep.ranks, nodes_of(sweep, cluster), cluster).front().domains;
    if (domains == 1) continue;
    const auto largest = std::ranges::max_element(sweep.rows, {}, &MeasuredSweep::Row::bytes);
    const double expected = predict(sweep, cluster)[largest - sweep.rows.begin()].microseconds;
    if (domains > 2 || sweep.ranks == 2 || sweep.kind != MoveKind::all_reduce ||
        std::abs(std::log(largest->microseconds / expected)) > std::log(kClearlySlower))
      return false;
    crosses = true;
  }
  return crosses;
}

Cluster calibrate(const Cluster& start, const Measurements& measurements) {
  Cluster fitted = Fit(start, measurements).run();
  for (const Figure<Gpu>& figure : kGpuFigures) {
    if (fitted.gpu.*figure.member != start.gpu.*figure.member) std::erase(fitted.gpu.estimated, figure.name);
  }
  for (size_t level = 0; level < fitted.levels.size(); ++level)
    fitted.levels[level].is_estimated =
        fitted.levels[level].is_estimated && fitted.levels[level].gb_per_s == start.levels[level].gb_per_s;
  return fitted;
}

}  // namespace dtplan
