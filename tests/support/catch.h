#pragma once

// Catch2 v2 and v3 under one set of names.
#ifdef DTPLAN_CATCH2_V3
#include <catch2/catch_all.hpp>
using Catch::Approx;
inline auto says(const std::string& text) { return Catch::Matchers::ContainsSubstring(text); }
#else
#include <catch2/catch.hpp>
inline auto says(const std::string& text) { return Catch::Matchers::Contains(text); }
#endif
