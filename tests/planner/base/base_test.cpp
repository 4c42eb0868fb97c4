#include <cmath>

#include "kernels/narrow_floats.h"
#include "kernels/philox.h"
#include "planner/base/text.h"
#include "planner/base/units.h"
#include "tests/support/catch.h"

using namespace dtplan;

TEST_CASE("sizes are read in binary and decimal units") {
  CHECK(parse_bytes("70GiB") == int64_t{70} << 30);
  CHECK(parse_bytes(" 80 gb") == 80'000'000'000);
  CHECK(parse_bytes("1.5KiB") == 1536);
  CHECK(parse_bytes("1024") == 1024);
  for (const char* bad : {"", "GiB", "-1GiB", "70GiBs", "nan", "1e30"})
    CHECK_THROWS_WITH(parse_bytes(bad), says("is not a size"));
}

TEST_CASE("a size written as a flag reads back as no less") {
  for (int64_t bytes = 1; bytes < int64_t{1} << 50; bytes = bytes * 7 + 3)
    CHECK(parse_bytes(format_bytes_as_flag(bytes)) >= bytes);
}

TEST_CASE("a glob matches whole names, and only * and ? are special") {
  CHECK(glob_matches("*.q_proj.*", "layers.0.q_proj.weight"));
  CHECK(glob_matches("w[?]", "w[1]"));
  CHECK_FALSE(glob_matches("q_proj", "layers.0.q_proj.weight"));
  CHECK_FALSE(glob_matches("a*b", "abc"));
}

TEST_CASE("philox gives the published known answer") {
  const kernels::PhiloxBlock block = kernels::philox(0, 0, 0);
  CHECK(std::vector{block.x, block.y, block.z, block.w} ==
        std::vector{0x6627e8d5U, 0xe169c58dU, 0xbc57ac4cU, 0x9b00dbd8U});
}

TEST_CASE("8-bit floats round and overflow as PyTorch's do") {
  const auto rounded = [](float value, kernels::FloatFormat format) {
    return kernels::widen(kernels::narrow(value, format), format);
  };
  CHECK(rounded(0.3F, kernels::kFloat8E4M3) == 0.3125F);
  CHECK(rounded(-1000, kernels::kFloat8E4M3) == -448);
  CHECK(rounded(0x1.8p-10F, kernels::kFloat8E4M3) == 0x1p-9F);
  CHECK(rounded(60000, kernels::kFloat8E5M2) == 57344);
  CHECK(std::isinf(rounded(61440, kernels::kFloat8E5M2)));
  CHECK(std::isnan(rounded(NAN, kernels::kFloat8E4M3)));
}

TEST_CASE("16-bit floats round to the nearest, and every one survives a round trip") {
  CHECK(kernels::to_float16(1.0F) == 0x3C00);
  CHECK(kernels::to_float16(65520.0F) == 0x7C00);
  CHECK(kernels::to_float16(1.0F + 0x1p-11F) == 0x3C00);
  CHECK(kernels::to_bfloat16(1.0F + 0x3p-8F) == 0x3F82);
  int changed = 0;
  for (int pattern = 0; pattern < 1 << 16; ++pattern) {
    const auto bits = static_cast<uint16_t>(pattern);
    if (const float half = kernels::from_float16(bits);
        !std::isnan(half) && kernels::to_float16(half) != bits)
      ++changed;
    if (const float brain = kernels::from_bfloat16(bits);
        !std::isnan(brain) && kernels::to_bfloat16(brain) != bits)
      ++changed;
  }
  CHECK(changed == 0);
}
