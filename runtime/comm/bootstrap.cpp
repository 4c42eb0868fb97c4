#include "runtime/comm/bootstrap.h"

#include <numeric>

namespace dtplan::runtime {

Rejection timed_out(std::string_view what, int rank, int peer, Nanoseconds timeout) {
  return Rejection("{} timed out: rank {} waited {} for rank {}; if that rank is only slow, raise --timeout",
                   what, rank, format_time(timeout), peer);
}

Group Bootstrap::everyone() const {
  Group group(size());
  std::iota(group.begin(), group.end(), 0);
  return group;
}

}  // namespace dtplan::runtime
