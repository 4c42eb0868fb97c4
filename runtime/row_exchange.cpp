#include "runtime/row_exchange.h"

#include "planner/base/arithmetic.h"
#include "runtime/symmetric/communicator.h"

namespace dtplan::runtime {

bool RowExchange::fits_kernels() const {
  using namespace kernels::symmetric;
  return bins >= 1 && bins <= kMaxExperts && chunks() <= kMaxChunks && count(group) <= kMaxTeam &&
         bin_rows >= 1;
}

void RowExchange::run_on(symmetric::Communicator& communicator, std::byte* in, std::byte* out,
                         const int64_t* table) const {
  // The table says already what arrives, so the kernel's own account of it is not kept.
  std::byte* scratch = communicator.allocate(2 * chunks() * static_cast<int64_t>(sizeof(int64_t)));
  auto* arrived = reinterpret_cast<int64_t*>(scratch);
  const symmetric::Rows from{in, in_rows(), row_bytes}, to{out, out_rows(), row_bytes};
  if (combines) {
    communicator.all_to_all_vdev_2d_offset(group, from, to, table + chunks(), arrived,
                                           static_cast<int>(bins));
  } else {
    communicator.all_to_all_vdev_2d(group, from, to, table, arrived, static_cast<int>(bins), bin_rows);
  }
  communicator.free(scratch);
}

int64_t RowExchange::bytes_received(std::span<const int64_t> table) const {
  int64_t bytes = 0;
  for (const Round& round : rounds(table)) {
    for (int peer = 0; peer < count(group); ++peer) bytes += peer == member ? 0 : round.receives[peer].bytes;
  }
  return bytes;
}

std::vector<RowExchange::Round> RowExchange::rounds(std::span<const int64_t> table) const {
  const auto stretch = [&](int64_t first, int64_t rows, int64_t limit) {
    if (rows != 0 && (rows < 0 || first < 0 || rows > limit || first > limit - rows))
      throw InputError("a split of {} rows from row {} runs outside a buffer of {}", rows, first, limit);
    return Stretch{rows == 0 ? 0 : first * row_bytes, rows * row_bytes};
  };
  std::vector<Round> result(bins);
  int64_t next_packed = 0;
  for (int peer = 0; peer < count(group); ++peer) {
    for (int64_t bin = 0; bin < bins; ++bin) {
      const int64_t rows = table[peer * bins + bin], chunk = bin * count(group) + peer;
      const Stretch packed = stretch(next_packed, rows, packed_rows);
      const Stretch binned = stretch(table[2 * chunks() + chunk], table[chunks() + chunk], bins * bin_rows);
      result[bin].sends.push_back(combines ? binned : packed);
      result[bin].receives.push_back(combines ? packed : binned);
      next_packed += rows;
    }
  }
  return result;
}

}  // namespace dtplan::runtime
