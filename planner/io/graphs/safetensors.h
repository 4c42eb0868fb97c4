#pragma once

#include "planner/io/text/files.h"
#include "planner/ir/array.h"
#include "planner/ir/graph.h"

namespace dtplan::io {

using NamedDTypes = std::map<std::string, DType>;
/// Under both their names and their paths.
NamedDTypes input_dtypes(const Graph& graph);
NamedDTypes output_dtypes(const Graph& graph);

/// `wanted` has a graph's tensors. One that the file holds in an unsigned dtype which graphs lack is
/// converted, if its values fit. Any other tensor in a dtype that graphs lack is passed over.
NamedArrays read_safetensors_for(const Path& path, const NamedDTypes& wanted);
inline NamedArrays read_safetensors(const Path& path) { return read_safetensors_for(path, {}); }

/// How the header starts in a file that dtplan wrote. A later `run --save` replaces only such a file.
constexpr std::string_view kSavedRunMark = R"({"__metadata__":{"writer":"dtplan"})";
void write_safetensors(const Path& path, const NamedArrays& tensors);

}  // namespace dtplan::io
