#include <algorithm>

#include "runtime/cpu/collectives.h"
#include "runtime/symmetric/communicator.h"

namespace dtplan::runtime::cpu {
namespace {

class SymmetricCollectives : public Collectives {
 public:
  explicit SymmetricCollectives(std::unique_ptr<symmetric::Communicator> communicator)
      : communicator_(std::move(communicator)) {}

  std::vector<Array> exchange(const Meeting& meeting, const std::vector<Array>& pieces,
                              const std::vector<TensorType>& expected) override {
    std::vector<Array> received;
    std::vector<symmetric::Span> sends, receives;
    for (int member = 0; member < count(pieces); ++member) {
      sends.push_back({pieces[member].data(), pieces[member].type.bytes()});
      received.push_back(Array::allocate(expected[member]));
      receives.push_back({received.back().data(), expected[member].bytes()});
    }
    communicator_->set_label(meeting.name);
    communicator_->exchange(meeting.group, sends, receives);
    communicator_->check();
    return received;
  }

  Array reduce_scatter(const Meeting& meeting, const std::vector<Array>& pieces,
                       const Reduction& reduction) override {
    std::vector<int64_t> counts;
    int64_t bytes = 0;
    for (const Array& piece : pieces) {
      counts.push_back(piece.elements());
      bytes += piece.type.bytes();
    }
    std::byte* packed = communicator_->allocate(bytes);
    std::byte* target = packed;
    for (const Array& piece : pieces) target = std::copy_n(piece.data(), piece.type.bytes(), target);
    Array result = Array::allocate(pieces[meeting.position].type);
    communicator_->set_label(meeting.name);
    communicator_->reduce_scatter(meeting.group, packed, result.data(), counts, result.type.dtype, reduction);
    communicator_->free(packed);
    communicator_->check();
    return result;
  }

  Array all_reduce(const Meeting& meeting, const Array& part, const Reduction& reduction) override {
    Array result = Array::allocate(part.type);
    communicator_->set_label(meeting.name);
    communicator_->all_reduce(meeting.group, part.data(), result.data(), part.elements(), part.type.dtype,
                              reduction);
    communicator_->check();
    return result;
  }

  void exchange_rows(const RowExchange& rows, const Array& in, const Array& out,
                     const std::vector<int64_t>& table) override {
    if (!rows.fits_kernels()) return Collectives::exchange_rows(rows, in, out, table);
    communicator_->set_label(rows.name);
    rows.run_on(*communicator_, in.data(), out.data(), table.data());
    communicator_->check();
  }

 private:
  std::unique_ptr<symmetric::Communicator> communicator_;
};

}  // namespace

std::unique_ptr<Collectives> collectives_over(std::unique_ptr<symmetric::Communicator> communicator) {
  return std::make_unique<SymmetricCollectives>(std::move(communicator));
}

}  // namespace dtplan::runtime::cpu
