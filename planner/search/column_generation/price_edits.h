#pragma once

#include "planner/solver/core/multipliers.h"

namespace dtplan::lazy {

solver::Prices scaled(solver::Prices prices, double factor);

/// The same total on at most `most_moments` moments, none of which has a negligible share.
solver::Prices merged(solver::Prices prices, int most_moments);

}  // namespace dtplan::lazy
