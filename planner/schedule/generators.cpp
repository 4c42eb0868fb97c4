#include <algorithm>
#include <deque>

#include "planner/base/error.h"
#include "planner/schedule/schedule.h"

namespace dtplan {
namespace {

/// Writes one rank's tasks. Each of its chunks, or virtual stages, takes the micro-batches in turn, and a
/// task past the last one is left out.
class RowWriter {
 public:
  RowWriter(const ScheduleShape& shape, int rank)
      : shape_(shape), ranks_(shape.ranks), rank_(rank), next_(shape.virtual_stages) {}

  std::vector<Task> write() {
    switch (shape_.kind) {
      case ScheduleKind::gpipe:
        alternate(shape_.microbatches, shape_.microbatches, 0);
        break;
      case ScheduleKind::one_f_one_b:
        alternate(ranks_ - 1 - rank_, shape_.microbatches, 0);
        break;
      case ScheduleKind::interleaved:
        interleaved();
        break;
      case ScheduleKind::zb_h1:
        alternate(ranks_ - 1 - rank_, shape_.microbatches, rank_);
        break;
      case ScheduleKind::zb_h2:
        alternate(2 * (ranks_ - 1 - rank_), shape_.microbatches, 2 * rank_);
        break;
      case ScheduleKind::zb_v:
        zb_v();
        break;
      case ScheduleKind::dualpipe_v:
        dualpipe_v();
    }
    while (!put_off_.empty()) catch_up();
    return std::move(tasks_);
  }

 private:
  static constexpr int kDown = 0, kUp = 1;  // The two arms of a V.

  void add(int chunk, Pass pass) {
    const int microbatch = next_[chunk][static_cast<int>(pass)]++;
    const bool turns = shape_.kind >= ScheduleKind::zb_v && chunk == kUp;
    if (microbatch < shape_.microbatches)
      tasks_.push_back({turns ? 2 * ranks_ - 1 - rank_ : chunk * ranks_ + rank_, pass, microbatch});
  }
  void forward(int chunk) { add(chunk, Pass::forward); }
  /// Leaves its weight gradient for catch_up().
  void input_gradient(int chunk) {
    add(chunk, Pass::backward);
    if (shape_.splits_backward()) put_off_.push_back(chunk);
  }
  void catch_up() {
    add(put_off_.front(), Pass::weight_gradient);
    put_off_.pop_front();
  }
  void backward(int chunk) {
    add(chunk, Pass::backward);
    add(chunk, Pass::weight_gradient);
  }

  /// `warm_up` forward tasks, and then one forward and one backward in turn. Chunks take `group`
  /// micro-batches each, and up to `lag` weight gradients are put off.
  void alternate(int warm_up, int group, int lag) {
    const int chunks = shape_.virtual_stages;
    const int total = chunks * shape_.microbatches;
    for (int index = 0; index < total + warm_up; ++index) {
      if (index < total) forward(index / group % chunks);
      if (index < warm_up) continue;
      input_gradient(chunks - 1 - (index - warm_up) / group % chunks);
      if (count(put_off_) > lag) catch_up();
    }
  }

  /// Narayanan et al., arXiv 2104.04473.
  void interleaved() {
    const int group = shape_.microbatches / std::max(1, shape_.microbatches / ranks_);
    alternate((shape_.virtual_stages - 1) * group + 2 * (ranks_ - 1 - rank_), group, 0);
  }

  template <class Body>
  static void repeat(int times, const Body& body) {
    for (int time = 0; time < times; ++time) body();
  }

  /// Qi et al., arXiv 2401.10241.
  void zb_v() {
    const int later = ranks_ - rank_;
    repeat(2 * later - 1, [&] { forward(kDown); });
    repeat(rank_, [&] { forward(kUp), forward(kDown); });
    repeat(later, [&] { forward(kUp), backward(kUp); });
    repeat(std::max(2 * ranks_ - 1, shape_.microbatches) - ranks_,
           [&] { forward(kDown), backward(kDown), forward(kUp), backward(kUp); });
    repeat(rank_, [&] { input_gradient(kDown), input_gradient(kUp); });
    repeat(later, [&] { add(kDown, Pass::backward), add(kDown, Pass::weight_gradient); });
  }

  /// DualPipe (arXiv 2412.19437) cut in half. Its overlapped pairs run one after the other.
  void dualpipe_v() {
    const int later = ranks_ - 1 - rank_;
    repeat(2 * later, [&] { forward(kDown); });
    repeat(rank_ + 1, [&] { forward(kDown), forward(kUp); });
    repeat(later, [&] { backward(kUp), forward(kUp); });
    repeat(shape_.microbatches - 2 * ranks_ + rank_ + 1,
           [&] { forward(kDown), backward(kUp), forward(kUp), backward(kDown); });
    repeat(later, [&] { backward(kUp), forward(kUp), backward(kDown); });
    for (int index = 0; index < 2 * (rank_ + 1); ++index) {
      const int chunk = index % 2 == 0 ? kUp : kDown;
      index <= rank_ ? backward(chunk) : input_gradient(chunk);
    }
    repeat(later, [&] { catch_up(), input_gradient(kDown); });
  }

  ScheduleShape shape_;
  int ranks_, rank_;
  std::vector<std::array<int, kPasses>> next_;  ///< By chunk and pass.
  std::deque<int> put_off_;                     ///< Chunks.
  std::vector<Task> tasks_;
};

}  // namespace

std::string ScheduleShape::obstacle() const {
  const int wanted = kind >= ScheduleKind::zb_v ? 2 : 1;
  if (kind == ScheduleKind::interleaved) {
    const int rounds = std::max(1, microbatches / ranks);
    if (virtual_stages < 2) return "interleaved needs 2 or more virtual stages";
    if (microbatches % rounds != 0)
      return fmt::format("interleaved runs {} rounds on {} ranks, which do not divide {} micro-batches",
                         rounds, ranks, microbatches);
  } else if (virtual_stages != wanted) {
    return fmt::format("{} has {} a rank, not {}", to_string(kind), wanted == 1 ? "1 stage" : "2 stages",
                       virtual_stages);
  }
  if (kind == ScheduleKind::dualpipe_v && microbatches < 2 * ranks)
    return fmt::format("dualpipe-v on {} ranks needs {} or more micro-batches", ranks, 2 * ranks);
  return "";
}

Schedule make_schedule(const ScheduleShape& shape) {
  if (const std::string obstacle = shape.obstacle(); !obstacle.empty()) throw InputError("{}", obstacle);
  Schedule schedule;
  for (int rank = 0; rank < shape.ranks; ++rank) schedule.push_back(RowWriter(shape, rank).write());
  return schedule;
}

}  // namespace dtplan
