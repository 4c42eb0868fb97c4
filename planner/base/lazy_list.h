#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

namespace dtplan {

/// Items that are each made once, by whichever thread first asks.
template <class Item>
class LazyList {
 public:
  explicit LazyList(int size) : slots_(size) {}

  template <class Make>
  const Item& get(int index, Make&& make) const {
    Slot& slot = slots_[index];
    if (!slot.is_made.load(std::memory_order_acquire)) {
      const std::lock_guard lock(slot.mutex);
      if (!slot.item) slot.item = std::make_unique<Item>(make());
      slot.is_made = true;
    }
    return *slot.item;
  }

 private:
  struct Slot {
    std::atomic<bool> is_made = false;
    std::mutex mutex;
    std::unique_ptr<Item> item;
  };
  mutable std::vector<Slot> slots_;
};

}  // namespace dtplan
