#pragma once

#include "planner/io/text/files.h"
#include "planner/ir/array.h"

namespace dtplan::io {

NamedArrays read_safetensors(const Path& path);
void write_safetensors(const Path& path, const NamedArrays& tensors);
/// Throws unless --save may write here.
void check_safetensors_destination(const Path& path);

}  // namespace dtplan::io
