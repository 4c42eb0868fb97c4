#pragma once

#include <string>

namespace dtplan::io {

/// Turns JSON as people and Python write it into strict JSON with the same lines: comments and trailing
/// commas become blanks, and a bare Infinity or NaN becomes "inf" or "nan". Throws if the text is past a
/// limit on nesting or on the length of a list, which it finds without building anything.
void make_strict(std::string& text);

/// What to tell the user of a file that is no JSON at all; null if it might be.
const char* other_format_of(std::string_view text);

}  // namespace dtplan::io
