#pragma once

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
    std::call_once(slot.once, [&] { slot.item = std::make_unique<Item>(make()); });
    return *slot.item;
  }

 private:
  struct Slot {
    std::once_flag once;
    std::unique_ptr<Item> item;
  };
  mutable std::vector<Slot> slots_;
};

}  // namespace dtplan
