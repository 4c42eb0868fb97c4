#pragma once

#include "planner/ir/array.h"
#include "runtime/comm/bootstrap.h"

namespace dtplan::runtime {

/// One rank's end of the ordered messages between ranks.
class Messenger : public Bootstrap {
 public:
  /// Never blocks.
  virtual void send(int to, Array message) = 0;
  /// Throws if the message is not there within the timeout, naming the collective `what`.
  virtual Array receive(int from, std::string_view what) = 0;
  /// Ends a collective: after it, what was sent arrives with no more help from this rank.
  virtual void flush(std::string_view /*what*/) {}

  std::vector<std::string> all_gather(const Group& group, const std::string& mine,
                                      std::string_view what) final;
};

}  // namespace dtplan::runtime
