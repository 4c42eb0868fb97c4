#pragma once

#include "runtime/symmetric/communicator.h"

namespace dtplan::runtime::symmetric {

/// Heap space that one call borrows. It can be given back before the call's kernels have run, since whatever
/// uses it next runs after them.
class Communicator::Scratch {
 public:
  explicit Scratch(Communicator& owner) : owner_(owner) {}
  ~Scratch() {
    for (std::byte* buffer : buffers_) owner_.free(buffer);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  std::byte* take(int64_t bytes) { return buffers_.emplace_back(owner_.allocate(bytes)); }

 private:
  Communicator& owner_;
  std::vector<std::byte*> buffers_;
};

inline bool overlap(Span a, Span b) {
  return a.bytes > 0 && b.bytes > 0 && std::less()(a.data, b.data + b.bytes) &&
         std::less()(b.data, a.data + a.bytes);
}

}  // namespace dtplan::runtime::symmetric
