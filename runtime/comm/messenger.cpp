#include "runtime/comm/messenger.h"

#include <cstring>

namespace dtplan::runtime {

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
