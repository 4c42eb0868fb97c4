#pragma once

#include <string>
#include <vector>

#include "planner/compare/verdict.h"

/// What `check` prints, in each of its forms.
namespace dtplan::app {

struct CheckResults {
  Tolerances tolerances;
  std::vector<Verdict> verdicts{};

  int number_of(Verdict::Status status) const;
  /// "2 baselines: 1 failed, 1 passed"
  std::string tally() const;
  /// Why it failed or broke, a sentence a reason.
  std::vector<std::string> failures(const Verdict& verdict) const;
};

using dtplan::to_string;
std::string_view to_string(Verdict::Status status);

std::string check_text(const CheckResults& results, bool has_colour);
std::string check_json(const CheckResults& results);
std::string check_junit(const CheckResults& results);
/// For a pull request's comment or a job's summary.
std::string check_markdown(const CheckResults& results);

}  // namespace dtplan::app
