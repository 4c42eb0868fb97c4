#pragma once

#include "app/flags/planning_flags.h"

/// A plan records whichever flags PlanningFlags adds, but for those that cannot change it.
namespace dtplan::app {

/// Whether this value of the option is a file, rather than a preset, a mesh or a word.
bool names_a_file(const CLI::Option& option, const std::string& value);

/// What `command`, which has the planning flags, was given.
io::Origin origin_of(const CLI::App& command, const io::Path& graph);

/// Whether the flag's work is done in the graph that a plan holds.
bool shapes_the_graph(const std::string& flag);

/// Whether the flag's work is done in the cluster that a plan holds.
bool sets_prices(const std::string& flag);

/// `given`, unless the graph that it names was `opened` as a plan. A plan's copy of its graph never changes,
/// so then it names what that plan was made from, with the flags that went into the copy.
io::Origin traced_to_graph(const io::Document& opened, const io::Origin& given);

/// The planning flags that a plan records, with those that are given now in their place. A flag that may be
/// repeated keeps the values of both.
class RecordedFlags {
 public:
  /// Throws if the record has a flag or a value that the command line would refuse.
  RecordedFlags(const io::Origin& recorded, const io::Origin& given, int threads);

  const PlanningFlags& planning() const { return planning_; }
  /// In the one form that origin_of() gives.
  io::Origin origin() const { return origin_of(command_, graph_); }

 private:
  CLI::App command_;
  PlanningFlags planning_;
  io::Path graph_;
};

}  // namespace dtplan::app
