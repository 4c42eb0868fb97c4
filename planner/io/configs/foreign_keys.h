#pragma once

#include "planner/io/configs/config_keys.h"

namespace dtplan::io {

/// Throws if a key that the family does not know describes a part of a model that it does not build.
/// transformers ignores such a key, but a config that has it is for another model than its type says.
void refuse_foreign_keys(const ConfigKeys& keys, const std::string& export_advice);

}  // namespace dtplan::io
