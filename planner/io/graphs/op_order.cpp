#include "planner/io/graphs/op_order.h"

#include <algorithm>
#include <queue>

#include "planner/base/arithmetic.h"
#include "planner/base/text.h"

namespace dtplan::io {
namespace {

/// Calls `visit` with each tensor that a name, a {"name": ...} or a list of those stands for.
template <class Visit>
void for_each_name(const Json& value, const Visit& visit) {
  if (value.is_string()) visit(std::string_view(value.get_ref<const std::string&>()));
  if (value.is_object() && value.contains("name")) for_each_name(value["name"], visit);
  if (!value.is_array()) return;
  for (const Json& item : value) for_each_name(item, visit);
}

template <class Visit>
void for_each_operand(const Field& op, const Visit& visit) {
  const std::optional<Field> inputs = op.find("inputs");
  if (!inputs || !inputs->json().is_object()) return;
  for (const auto& [key, value] : inputs->json().get_ref<const Json::object_t&>()) {
    if (key != "comment") for_each_name(value, visit);
  }
}

struct Need {
  int op;
  std::string_view tensor;
};

/// Every op that still waits needs another that does, so following those must come round.
[[noreturn]] void fail_on_cycle(const std::vector<Field>& ops, const std::vector<std::vector<Need>>& needs,
                                const std::vector<int>& waits) {
  const auto next = [&](int op) {
    return *std::ranges::find_if(needs[op], [&](const Need& need) { return waits[need.op] > 0; });
  };
  auto start =
      static_cast<int>(std::ranges::find_if(waits, [](int number) { return number > 0; }) - waits.begin());
  for (std::vector<bool> is_seen(ops.size()); !is_seen[start]; start = next(start).op) is_seen[start] = true;
  constexpr size_t kMaxShown = 8;
  std::vector<std::string> names;
  Need need = next(start);
  for (; need.op != start; need = next(need.op)) {
    if (names.size() <= kMaxShown)
      names.push_back(names.size() < kMaxShown ? fmt::format("'{}'", need.tensor) : "...");
  }
  names.push_back(fmt::format("'{}'", need.tensor));
  ops[start].fail("the ops form a cycle: '{}' needs {}; make one of them read something else", need.tensor,
                  join(names, ", which needs "));
}

}  // namespace

OpSorter::OpSorter(const Field& inputs, const Field& ops) : ops_(ops.items()) {
  constexpr int kInput = -1;
  std::unordered_map<std::string_view, int> makers;
  for_each_name(inputs.json(), [&](std::string_view name) { makers.emplace(name, kInput); });
  for (int op = 0; op < count(ops_); ++op) {
    if (const std::optional<Field> results = ops_[op].find("outputs"))
      for_each_name(results->json(), [&](std::string_view name) { makers.emplace(name, op); });
  }
  std::vector<std::vector<Need>> needs(ops_.size());
  int64_t early = 0;
  int64_t late = 0;
  for (int op = 0; op < count(ops_); ++op) {
    for_each_operand(ops_[op], [&](std::string_view name) {
      const auto maker = makers.find(name);
      if (maker == makers.end() || maker->second == kInput) return;
      needs[op].push_back({maker->second, name});
      ++(maker->second < op ? early : late);
    });
  }
  differs_ = late > 0;
  if (!differs_) return;

  std::vector<std::vector<int>> followers(ops_.size());
  std::vector<int> waits(ops_.size());
  // Of the ops that can run, the first in the file does; or the last, if the file is written from the end.
  const int sign = early == 0 ? 1 : -1;
  std::priority_queue<int> ready;
  for (int op = 0; op < count(ops_); ++op) {
    for_each_operand(ops_[op], [&](std::string_view name) { ++readers_[name]; });
    for (const Need& need : needs[op]) followers[need.op].push_back(op);
    waits[op] = count(needs[op]);
    if (waits[op] == 0) ready.push(sign * op);
  }
  std::vector<Field> sorted;
  while (!ready.empty()) {
    const int op = sign * ready.top();
    ready.pop();
    sorted.push_back(ops_[op]);
    for (const int follower : followers[op]) {
      if (--waits[follower] == 0) ready.push(sign * follower);
    }
  }
  if (sorted.size() < ops_.size()) fail_on_cycle(ops_, needs, waits);
  ops_ = std::move(sorted);
}

int OpSorter::readers(const std::string& name) const {
  return readers_.contains(name) ? readers_.at(name) : 0;
}

}  // namespace dtplan::io
