#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "planner/io/text/json.h"

namespace dtplan::io {

/// One table of an nccl-tests log, and whatever the lines above it say.
struct NcclTable {
  struct Row {
    int64_t bytes = 0, elements = 0;
    int width = 0;      ///< Of an element, in bytes.
    std::string redop;  ///< Empty if there is no such column.
    int64_t root = -1;
    double microseconds = 0, algorithm_gb_per_s = 0, bus_gb_per_s = 0;  ///< Out of place.
    bool is_checked = false, checks_only_out_of_place = false;
    bool is_wrong = false;  ///< In place or out of place.
  };
  struct Rank {
    int group = 0;
    std::string host, slot, device;
  };

  int line = 0;            ///< Of the first row.
  std::string collective;  ///< Empty if no line names it.
  int gpus_per_thread = 1;
  std::map<int, Rank> ranks;
  bool has_redop_column = false;
  /// The first version of nccl-tests: times in milliseconds, and the sizes of gathers and scatters a rank's.
  bool is_first_layout = false;
  bool shows_host_time = false;
  std::string unusable;      ///< Why `dtplan bench` says that these are not NCCL's times on a cluster.
  std::string wrong_values;  ///< Where the test says that the collective gave some. Empty if it does not.
  std::vector<Row> rows;
};

/// Passes over launchers' prefixes and NCCL's debug lines, even those that cut a row in two.
std::vector<NcclTable> nccl_tables(std::string_view log);

/// In bytes; 0 if it is not a type's name.
int nccl_type_width(std::string_view type);
/// "all_reduce" for "./build/all_reduce_perf". Empty if it is not the path of one of the tests.
std::string nccl_test_in(std::string_view path);

/// The line's words, without terminal colours. A '#' counts as a blank.
std::vector<std::string> words_of(std::string_view line);
std::vector<std::string_view> lines_of(std::string_view text);

/// The file that a test of nccl-tests writes with -J, as the table that it printed.
NcclTable nccl_table_from_json(const Field& report);

}  // namespace dtplan::io
