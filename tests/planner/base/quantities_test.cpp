#include "planner/base/quantities.h"

#include "planner/base/units.h"
#include "planner/search/presets/presets.h"
#include "planner/sharding/mesh.h"
#include "tests/support/catch.h"

using namespace dtplan;

TEST_CASE("a count is decimal, and may be grouped or have a binary suffix") {
  const std::vector<std::pair<const char*, int64_t>> rows = {
      {"010", 10},      {"08", 8},
      {" +8 ", 8},      {"-1", -1},
      {"8k", 8192},     {"128K", 131072},
      {"1.5k", 1536},   {"1M", 1 << 20},
      {"8Ki", 8192},    {"8,192", 8192},
      {"8_192", 8192},  {"1e3", 1000},
      {"8192.0", 8192}, {"1,048,576", 1 << 20},
      {"0x2A", 42},     {"9_223_372_036_854_775_807", INT64_MAX}};
  for (const auto& [text, count] : rows) {
    CAPTURE(text);
    CHECK(parse_count(text) == count);
  }
  for (const char* bad : {"", "k", "8kk", "8kb", "1.5", "0.1k", "8,19", "0,500", "8192,192", "8.192",
                          "32.000", "_8", "+-8", "nan", "inf", "1e30", "0x", "0x-1", "9223372036854775808"}) {
    CAPTURE(bad);
    CHECK_FALSE(parse_count(bad));
  }
}

TEST_CASE("a time is in seconds unless it has units") {
  const std::vector<std::pair<const char*, double>> rows = {
      {"010", 10},    {"10s", 10},     {"500ms", 0.5},  {"2m", 120},    {"2 Minutes", 120},
      {"1.5h", 5400}, {"1h30m", 5400}, {"1m 5sec", 65}, {"1e3s", 1000}, {"01:30:00", 5400}};
  for (const auto& [text, seconds] : rows) {
    CAPTURE(text);
    CHECK(parse_seconds(text) == seconds);
  }
  for (const char* bad : {"", "s", "10x", "1m30", "1:30", "-1s", "1,5s", "nan", "inf", "1e308h"}) {
    CAPTURE(bad);
    CHECK_FALSE(parse_seconds(bad));
  }
}

TEST_CASE("a size may be grouped, but has no decimal comma") {
  CHECK(parse_bytes("81,920 MiB") == int64_t{80} << 30);
  CHECK(parse_bytes("80_000_000_000") == 80'000'000'000);
  CHECK_THROWS_WITH(parse_bytes("79,5GiB"), says("is not a size"));
}

TEST_CASE("a mesh needs no names") {
  for (const char* text : {"8x10", "8X010", "8 x 10", "8*10", "8\u00d710", "8,10", "(8, 10)", "[8,10]",
                           "dp=8 tp=10", "dp:8,tp:10", "dp = 8, tp = 010,"}) {
    CAPTURE(text);
    CHECK(to_string(Mesh::parse(text)) == "dp=8,tp=10");
  }
  CHECK(to_string(Mesh::parse("1k")) == "dp=1024");
  CHECK(to_string(Mesh::parse("2x4x8")) == "dp0=2,dp1=4,tp=8");
  for (const char* bad : {"8x", "x8", "8xx8", "dp", "dp=8,8", "dp=8xtp=8", "2.5x2"})
    CHECK_THROWS_WITH(Mesh::parse(bad), says("is not a mesh axis"));
  CHECK_THROWS_WITH(Mesh::parse("0x8"), says("has size 0"));
}

TEST_CASE("strategies go by the names that DeepSpeed and PyTorch give them too") {
  for (const Preset& preset : presets(true)) CHECK(usual_strategy_name(preset.name) == preset.name);
  const std::vector<std::pair<const char*, const char*>> rows = {
      {"zero3", "fsdp"},       {"ZeRO-1", "zero1"},    {"FULL_SHARD", "fsdp"}, {"zero3+tp", "fsdp+tp"},
      {"TP+FSDP2", "fsdp+tp"}, {"hsdp_tp", "hsdp+tp"}, {"ddp+tp", "tp"},       {"dp", "ddp"}};
  for (const auto& [typed, name] : rows) CHECK(usual_strategy_name(typed) == name);
}
