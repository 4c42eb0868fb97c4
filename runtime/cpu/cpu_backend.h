#pragma once

#include <functional>

#include "runtime/backend.h"
#include "runtime/cpu/transport.h"

namespace dtplan::runtime::cpu {

class CpuBackend : public Backend {
 public:
  CpuBackend(int rank, Transport& transport) : rank_(rank), transport_(transport) {}

  Array upload(const Array& host) override { return host; }
  Array download(const Array& device) override { return device; }
  Array compute(const Launch& launch) override;
  Array redistribute(const Array& shard, const Move& move, const Region& from, const Region& to) override;
  int64_t bytes_received() const override { return bytes_received_; }

 private:
  /// Sends `piece_for(i)` to member i of the group, and returns what each member sent here.
  std::vector<Array> exchange(const std::vector<int>& group, const std::function<Array(int)>& piece_for);
  Array all_reduce(const Array& shard, const std::vector<int>& group, const Reduction& reduction);

  Array spread(const Array& shard, const std::vector<int>& group, const Region& from);

  int rank_;
  Transport& transport_;
  int64_t bytes_received_ = 0;
};

}  // namespace dtplan::runtime::cpu
