#pragma once

#include <memory>
#include <string>
#include <vector>

#include "planner/ir/reduction.h"
#include "runtime/comm/bootstrap.h"
#include "runtime/row_exchange.h"

namespace dtplan::runtime::cpu {

/// One collective, as one of its members sees it.
struct Meeting {
  Group group;
  int position;
  std::string name;  ///< For errors.
};

/// How CPU ranks move host arrays. Lists have an entry for each member.
class Collectives {
 public:
  virtual ~Collectives() = default;

  /// Sends the pieces, and returns those that the members sent here, which have the `expected` types.
  virtual std::vector<Array> exchange(const Meeting& meeting, const std::vector<Array>& pieces,
                                      const std::vector<TensorType>& expected) = 0;
  /// The reduction of the pieces that the members have for this one.
  virtual Array reduce_scatter(const Meeting& meeting, const std::vector<Array>& pieces,
                               const Reduction& reduction) = 0;
  /// Every member ends with the same bits.
  virtual Array all_reduce(const Meeting& meeting, const Array& part, const Reduction& reduction) = 0;
  /// By default, an exchange for each bin.
  virtual void exchange_rows(const RowExchange& rows, const Array& in, const Array& out,
                             const std::vector<int64_t>& table);
};

std::unique_ptr<Collectives> collectives_over(Messenger& messenger);
std::unique_ptr<Collectives> collectives_over(std::unique_ptr<symmetric::Communicator> communicator);

}  // namespace dtplan::runtime::cpu
