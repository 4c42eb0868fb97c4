#pragma once

#include <filesystem>
#include <random>
#include <string>

#include "planner/search/planner.h"
#include "runtime/run_report.h"

namespace dtplan::test {

/// A path in the source tree.
std::filesystem::path source_path(const std::string& relative);

/// From the text of a dtplan.graph/1 document.
Model model_from(const std::string& json);
Model example_model(const std::string& name);

PlannedProgram plan_on(Model model, const std::string& mesh, const std::string& strategy = "auto",
                       uint64_t seed = 0);
/// The memory that would do, by the OutOfMemory that `planning` must throw.
int64_t least_memory_in(const std::function<void()>& planning);
/// On seeded inputs.
RunReport run(const PlannedProgram& planned);
/// With its weights held and its micro-batches paired, whether or not that is faster.
PlannedProgram across_microbatches(Plan plan);

/// "all_gather:x,y all_reduce:y", in order.
std::string collectives_of(const PlannedProgram& planned);

/// The standard's distributions differ between libraries; this does not.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}
  int below(int bound) { return static_cast<int>(engine_() % bound); }
  int between(int low, int high) { return low + below(high - low + 1); }
  template <class List>
  auto among(const List& list) {
    return list[below(count(list))];
  }

 private:
  std::mt19937_64 engine_;
};

/// A chain of matmuls, pointwise ops, reductions and views over small, unevenly sized tensors.
Model random_model(Dice& dice, int ops);

/// A new folder, removed with its contents at the end.
class ScratchFolder {
 public:
  ScratchFolder();
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }
  std::filesystem::path write(const std::string& name, const std::string& contents) const;

 private:
  std::filesystem::path path_;
};

inline const std::vector<std::string> kNoFailures;

}  // namespace dtplan::test
