#pragma once

#include <filesystem>
#include <string_view>

namespace dtplan::runtime {

/// A library of dtplan's that is loaded on demand: the one beside the binary, as in a build, or else where it
/// would be installed.
std::filesystem::path loadable_module(std::string_view file_name);

}  // namespace dtplan::runtime
