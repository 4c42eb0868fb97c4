#pragma once

#include "runtime/backend.h"
#include "runtime/cpu/collectives.h"

namespace dtplan::runtime::cpu {

class CpuBackend : public Backend {
 public:
  explicit CpuBackend(Collectives& collectives) : collectives_(collectives) {}

  Array upload(const Array& host) override { return host; }
  Array download(const Array& device) override { return device; }
  Array compute(const Launch& launch) override;
  Array redistribute(const Array& shard, const Move& move, const Region& from, const Region& to) override;
  Array exchange_rows(const RowExchange& exchange, const Array& rows, const Array& table) override;
  Array transfer(int command, const Array& shard, const TensorType& type, int from, int to) override;
  Array pass_on(const Array& piece, const Group& group, int member) override;
  int64_t bytes_received() const override { return bytes_received_; }

 private:
  Array spread(const Meeting& meeting, const Array& shard, const Region& from, const Region& to);
  Array regroup(const Meeting& meeting, const Array& shard, const Move& move, const Region& from,
                const Region& to);

  Collectives& collectives_;
  int64_t bytes_received_ = 0;
};

}  // namespace dtplan::runtime::cpu
