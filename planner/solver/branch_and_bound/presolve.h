#pragma once

#include <optional>
#include <vector>

#include "planner/solver/branch_and_bound/substitution.h"
#include "planner/solver/core/effort.h"

namespace dtplan::solver {

/// A smaller problem in normal form, with the same optimum among the choices that fit and pay nothing
/// prohibitive.
struct Presolved {
  Problem problem;
  std::vector<Substitution> steps;

  Choice expand(Choice choice) const {
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) choice = step->expand(choice);
    return choice;
  }
  /// The nearest that the smaller problem comes to a choice of the whole: each node takes the state that
  /// agrees most.
  Choice project(const Choice& choice) const;
  /// All the steps as one.
  Substitution composed() const;
};

/// Starts with `first`. Then drops states that cannot fit, are prohibited or are dominated, and merges each
/// node that a neighbour decides. Nothing is returned if that shows that no such choice costs less than
/// `cutoff`.
std::optional<Presolved> presolve(const Problem& problem, Substitution first, double limit, double cutoff,
                                  const Effort& effort, double& work);

}  // namespace dtplan::solver
