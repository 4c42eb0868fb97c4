#pragma once

#include <cstddef>
#include <vector>

namespace dtplan {

/// Calls `visit` with each way to pick one item from each list. No list may be empty.
template <class T, class Visit>
void for_each_combination(const std::vector<std::vector<T>>& lists, Visit&& visit) {
  std::vector<size_t> position(lists.size());
  std::vector<T> picked(lists.size());
  for (bool more = true; more;) {
    for (size_t list = 0; list < lists.size(); ++list) picked[list] = lists[list][position[list]];
    visit(picked);
    more = false;
    for (size_t list = lists.size(); list-- > 0 && !more;) {
      more = ++position[list] < lists[list].size();
      if (!more) position[list] = 0;
    }
  }
}

}  // namespace dtplan
