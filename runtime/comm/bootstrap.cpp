#include "runtime/comm/bootstrap.h"

#include <cstring>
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

std::vector<std::string> Messenger::all_gather(const Group& group, const std::string& mine,
                                               std::string_view what) {
  const Array message = Array::allocate({{static_cast<int64_t>(mine.size())}, DType::uint8});
  std::memcpy(message.data(), mine.data(), mine.size());
  for (const int peer : group) send(peer, message);
  std::vector<std::string> texts;
  for (const int peer : group) {
    const Array received = receive(peer, what);
    texts.emplace_back(reinterpret_cast<const char*>(received.data()), received.type.bytes());
  }
  flush(what);
  return texts;
}

}  // namespace dtplan::runtime
