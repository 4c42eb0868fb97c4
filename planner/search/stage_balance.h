#pragma once

#include <functional>

#include "planner/base/hash.h"
#include "planner/schedule/replay.h"

namespace dtplan {

/// What a layer is estimated to take on a rank, for one micro-batch, in nanoseconds and bytes.
struct LayerLoad {
  /// A way to store its weights, gradients and optimizer state.
  struct Storage {
    double bytes = 0;
    double traffic = 0;  ///< For each micro-batch, beside the compute.
    double once = 0;     ///< At the end of the step.
  };
  std::array<double, 3> time{};  ///< By Pass, but for the update.
  Storage fast, lean;
  double saved = 0, deferred = 0, transient = 0;  ///< See LayerSize.
  double send = 0;                                ///< The time of what it sends on.
};

/// Layers dealt out to stages.
struct Balance {
  std::vector<int> firsts;  ///< By stage, its first layer; and then the number of layers.
  std::vector<int> levels;  ///< By stage, of recomputation.
  double step_time = 0;
  double bytes = 0;  ///< The least that the fullest rank needs.
};

/// Cuts layers into a schedule's stages, and chooses what each recomputes.
///
/// A rank takes the level of recomputation that is fastest within `room`, with each stage's saved activations
/// counted for its micro-batches in flight, and with what is left over spent on storing weights the fast way.
/// The cuts start at even shares of the time. A local search then moves one layer at a time, from the worst
/// rank to any other stage, while that lowers the excess memory, the slowest rank's time or the spread of the
/// stages' times, in that order. The step time is that of the schedule's replay.
class StageBalancer {
 public:
  /// Gives the layers at a level. It is asked for a level only if the one below leaves a rank short of
  /// memory.
  using Loads = std::function<const std::vector<LayerLoad>&(int level)>;

  StageBalancer(const Timetable& table, Loads loads, int levels, double room, double overlap_slowdown);

  /// Keeps `firsts` if there are any.
  Balance balance(std::vector<int> firsts) const;

 private:
  struct RankLoad {
    int level;
    double time, bytes;
    double fast_share;   ///< Of its weights.
    double squares = 0;  ///< The sum of its stages' squared times.
  };

  LayerLoad stage_load(const std::vector<int>& firsts, int stage, int level) const;
  double hidden(double compute, double traffic) const;
  /// Remembers what it has worked out, since a move changes few ranks.
  RankLoad rank_load(const std::vector<int>& firsts, int rank) const;
  RankLoad fresh_rank_load(const std::vector<int>& firsts, int rank) const;
  std::vector<int> even_cuts() const;
  /// The lower the better, and the rank that is worst.
  std::pair<std::array<double, 3>, int> score(const std::vector<int>& firsts) const;
  void improve(std::vector<int>& firsts) const;

  /// The micro-batches that a stage holds when its rank has put off the most weight gradients.
  struct Backlog {
    int in_flight = 0, put_off = 0;
  };

  const Timetable& table_;
  std::vector<Backlog> backlogs_;  ///< By stage.
  Loads loads_;
  int levels_;
  double room_, slowdown_;
  std::vector<std::vector<int>> stages_of_;  ///< By rank.
  mutable HashMap<uint64_t, RankLoad> known_;
};

}  // namespace dtplan
