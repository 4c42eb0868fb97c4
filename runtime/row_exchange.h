#pragma once

#include <span>
#include <string>
#include <vector>

#include "runtime/comm/group.h"

namespace dtplan::runtime {

namespace symmetric {
class Communicator;
}  // namespace symmetric

/// An all-to-all of rows whose sizes only the device knows. On one side the rows are packed by [member][bin];
/// on the other they lie by [bin][member], each bin `bin_rows` after the last. A dispatch goes from packed to
/// binned. Rows that nothing lands on are left unwritten.
///
/// Its table is int64 [3][members * bins]: the packed sizes, the binned sizes, and the binned offsets.
struct RowExchange {
  bool combines;
  std::string name;  ///< For errors.
  Group group;       ///< In the order of the blocks that they hold.
  int member;        ///< This rank's place in it.
  int64_t bins, bin_rows;
  int64_t packed_rows, row_bytes;

  int64_t chunks() const { return bins * std::ssize(group); }
  int64_t in_rows() const { return combines ? bins * bin_rows : packed_rows; }
  int64_t out_rows() const { return combines ? packed_rows : bins * bin_rows; }

  /// Whether the symmetric-memory kernels take so many members and bins.
  bool fits_kernels() const;
  /// Runs all_to_all_vdev_2d or its reverse. The pointers are the device's.
  void run_on(symmetric::Communicator& communicator, std::byte* in, std::byte* out,
              const int64_t* table) const;

  /// From the other members, by a copy of the table on the host.
  int64_t bytes_received(std::span<const int64_t> table) const;

  /// What one bin's rows take of the input and the output, by member.
  struct Round {
    std::vector<Stretch> sends, receives;
  };
  /// For transports that must be told sizes by the host: an exchange for each bin. Throws if the table
  /// reaches outside the buffers.
  std::vector<Round> rounds(std::span<const int64_t> table) const;
};

}  // namespace dtplan::runtime
