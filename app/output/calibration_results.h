#pragma once

#include <optional>
#include <string>

#include "planner/cost/measurements.h"

/// What `calibrate` prints and writes.
namespace dtplan::app {

struct Calibration {
  Measurements measurements;
  Cluster start;
  std::optional<Cluster> fitted;
};

std::string calibration_text(const Calibration& calibration);
std::string calibration_json(const Calibration& calibration);
std::string cluster_text(const Cluster& cluster);

}  // namespace dtplan::app
