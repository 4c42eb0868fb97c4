#include "planner/schedule/schedule.h"

#include <algorithm>

#include "planner/base/error.h"
#include "planner/base/quantities.h"
#include "planner/base/text.h"

namespace dtplan {
namespace {

constexpr int kUnknown = -1;

std::string task_text(const Task& task, bool splits_backward) {
  const std::string_view letters = splits_backward ? "FIWU" : "FBWU";
  return fmt::format("{}{}{}", task.stage, letters[static_cast<int>(task.pass)], task.microbatch);
}

bool has_weight_tasks(const std::vector<Task>& tasks) {
  return std::ranges::count(tasks, Pass::weight_gradient, &Task::pass) > 0;
}

/// Sets each stage's rank, and checks that each of its passes takes every micro-batch once, in turn.
void place_stages(const Schedule& schedule, Timetable& table) {
  std::vector<int> done(table.rank_of.size() * kPasses);
  for (int rank = 0; rank < table.ranks; ++rank) {
    for (const Task& task : schedule[rank]) {
      const auto reject = [&](const std::string& reason) {
        throw Rejection("rank {} of the pipeline has the task {}, but {}", rank,
                        task_text(task, table.splits_backward), reason);
      };
      if (task.stage >= table.stages() || task.microbatch >= table.microbatches)
        reject(fmt::format("there are {} stages and {} micro-batches", table.stages(), table.microbatches));
      int& holder = table.rank_of[task.stage];
      if (holder != kUnknown && holder != rank) reject(fmt::format("that stage is on rank {}", holder));
      holder = rank;
      if (const int next = done[task.segment()]++; next != task.microbatch)
        reject(fmt::format("micro-batch {} is next in that pass", next));
    }
    if (schedule[rank].empty()) throw Rejection("rank {} of the pipeline has no tasks", rank);
  }
  for (int segment = 0; segment < count(done); ++segment) {
    const Task missing{stage_of(segment), pass_of(segment), done[segment]};
    const bool is_listed = missing.pass < Pass::weight_gradient ||
                           (missing.pass == Pass::weight_gradient && table.splits_backward);
    if (is_listed && missing.microbatch < table.microbatches)
      throw Rejection("the schedule lacks the task {}", task_text(missing, table.splits_backward));
  }
}

/// Runs each rank as far as it can, again and again, until all have ended or none can go on.
std::vector<Task> by_end_time(const Schedule& schedule, const Timetable& table) {
  const auto awaited = [&](const Task& task) {
    if (task.pass == Pass::forward) return Task{task.stage - 1, Pass::forward, task.microbatch};
    if (task.pass == Pass::weight_gradient) return Task{task.stage, Pass::backward, task.microbatch};
    return task.stage + 1 < table.stages() ? Task{task.stage + 1, Pass::backward, task.microbatch}
                                           : Task{task.stage, Pass::forward, task.microbatch};
  };
  std::vector<int> ends(table.rank_of.size() * kPasses * table.microbatches, kUnknown);
  const auto end_of = [&](const Task& task) -> int& {
    return ends[static_cast<size_t>(task.segment()) * table.microbatches + task.microbatch];
  };
  std::vector<int> next(table.ranks), clock(table.ranks);
  std::vector<Task> order;
  for (size_t before = SIZE_MAX; order.size() != before;) {
    before = order.size();
    for (int rank = 0; rank < table.ranks; ++rank) {
      for (; next[rank] < count(schedule[rank]); ++next[rank]) {
        const Task& task = schedule[rank][next[rank]];
        const int ready = awaited(task).stage < 0 ? 0 : end_of(awaited(task));
        if (ready == kUnknown) break;
        const int length = task.pass == Pass::backward && !table.splits_backward ? 2 : 1;
        end_of(task) = clock[rank] = std::max(clock[rank], ready) + length;
        order.push_back(task);
      }
    }
  }
  std::vector<std::string> waits;
  for (int rank = 0; rank < table.ranks; ++rank) {
    if (next[rank] == count(schedule[rank])) continue;
    const Task& task = schedule[rank][next[rank]];
    waits.push_back(fmt::format("rank {} waits at {} for {}", rank, task_text(task, table.splits_backward),
                                task_text(awaited(task), table.splits_backward)));
  }
  if (!waits.empty()) throw Rejection("the schedule would deadlock: {}", join(waits, ", "));
  std::ranges::stable_sort(order, {}, [&](const Task& task) { return end_of(task); });
  return order;
}

}  // namespace

std::array<int, 3> flow_order(int segment) {
  const Pass pass = pass_of(segment);
  if (pass == Pass::forward) return {0, stage_of(segment), 0};
  return {pass == Pass::update ? 2 : 1, -stage_of(segment), static_cast<int>(pass)};
}

std::string to_string(const std::vector<Task>& tasks) {
  const bool splits_backward = has_weight_tasks(tasks);
  std::vector<std::string> cells;
  for (const Task& task : tasks) cells.push_back(task_text(task, splits_backward));
  return join(cells, ",");
}

std::vector<Task> parse_tasks(std::string_view row) {
  std::vector<Task> tasks;
  for (const std::string_view cell : split(row, ',')) {
    if (cell.empty()) continue;
    const size_t letter = cell.find_first_of("FBIW");
    const auto number = [&](std::string_view digits) {
      const int64_t value = letter == std::string_view::npos ? -1 : parse_count(digits).value_or(-1);
      if (value < 0 || value > INT16_MAX)
        throw InputError("'{}' is not a task; write a stage, F, B, I or W, and a micro-batch, as in 0F3",
                         cell);
      return static_cast<int>(value);
    };
    const int stage = number(cell.substr(0, letter));
    const Pass pass = cell[letter] == 'F'   ? Pass::forward
                      : cell[letter] == 'W' ? Pass::weight_gradient
                                            : Pass::backward;
    tasks.push_back({stage, pass, number(cell.substr(letter + 1))});
  }
  return tasks;
}

Timetable::Timetable(const Schedule& schedule, int stages, int microbatch_count)
    : ranks(count(schedule)),
      microbatches(microbatch_count),
      splits_backward(std::ranges::any_of(schedule, has_weight_tasks)),
      rank_of(stages, kUnknown),
      in_flight(stages) {
  place_stages(schedule, *this);
  order = by_end_time(schedule, *this);
  for (int stage = stages - 1; stage >= 0; --stage) order.push_back({stage, Pass::update, microbatches - 1});

  const Pass frees = pass_of(last_repeated(0));
  for (int rank = 0; rank < ranks; ++rank) {
    const auto change = [&](const Task& task) {
      return task.pass == Pass::forward ? 1 : task.pass == frees ? -1 : 0;
    };
    const std::vector<Task>& tasks = schedule[rank];
    int fullest = 0;
    for (int index = 0, held = 0, most = 0; index < count(tasks); ++index) {
      held += change(tasks[index]);
      if (held > most) std::tie(most, fullest) = std::pair(held, index);
    }
    for (int index = 0; index <= fullest; ++index) in_flight[tasks[index].stage] += change(tasks[index]);
  }
}

}  // namespace dtplan
