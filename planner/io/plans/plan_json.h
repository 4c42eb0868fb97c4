#pragma once

#include <array>

#include "planner/io/plans/origin.h"
#include "planner/io/text/json.h"
#include "planner/plan/plan.h"
#include "planner/plan/throughput.h"
#include "planner/step/passes/recipe.h"

/// The format dtplan.plan/1.
namespace dtplan::io {

/// The keys of a "summary" that follow from its others and from the graph.
constexpr std::array<const char*, 5> kDerivedSummaryKeys = {
    "exposed_comm_us", "tokens_per_s_per_gpu", "samples_per_s_per_gpu", "mfu", "device_memory_bytes"};

/// Throws an InputError if the document is malformed, and a Rejection if a placement does not suit its
/// tensor. What the plan claims is not checked here; see verify().
Plan plan_from_json(const Field& document);

/// `weights` is the path of the .pt2 that holds the graph's weights, or empty. `origin` may be null.
std::string plan_to_json(const Plan& plan, const std::string& weights, int threads, const Json& origin = {});

Json to_json(const Summary& summary);
/// With the throughput too.
Json summary_json(const Plan& plan);
Json summary_json(const Summary& summary, const Throughput& rates);

/// A plan's "origin". `folder` is the plan file's.
Origin origin_from_json(const Field& field, const Path& folder);
Json to_json(const Origin& origin, const Path& folder);

Json to_json(const Recipe& recipe);
Recipe recipe_from_json(const Field& field);

}  // namespace dtplan::io
