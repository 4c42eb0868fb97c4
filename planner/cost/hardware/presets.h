#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "planner/cost/cluster.h"

/// The files of hardware/, which are built into the program.
namespace dtplan {

/// H100s on InfiniBand.
const Cluster& default_cluster();
/// One for each GPU, on its usual fabrics. The first is the default.
const std::vector<Cluster>& cluster_presets();
std::vector<std::string> fabric_names();
std::vector<std::string> framework_names();

/// Whether it begins with the name of a GPU, as "h100" and "h100+efa" do.
bool names_a_preset(std::string_view text);
/// Reads a GPU and any fabrics, each perhaps with its Gb/s a GPU: "a100+pcie4+roce:100".
Cluster cluster_preset(std::string_view text);
/// Puts the fabric, as in "roce:100", in place of the links that it is for.
void set_fabric(std::string_view text, Cluster& cluster);
/// Replaces the framework, and the host's times with its own.
void set_framework(std::string_view name, Cluster& cluster);

}  // namespace dtplan
