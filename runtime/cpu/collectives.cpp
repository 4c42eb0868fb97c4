#include "runtime/cpu/collectives.h"

#include <algorithm>

#include "planner/base/arithmetic.h"
#include "runtime/host/combining.h"
#include "runtime/symmetric/communicator.h"

namespace dtplan::runtime::cpu {
namespace {

class MessageCollectives : public Collectives {
 public:
  explicit MessageCollectives(Messenger& messenger) : messenger_(messenger) {}

  std::vector<Array> exchange(const Meeting& meeting, const std::vector<Array>& pieces,
                              const std::vector<TensorType>& expected) override {
    const Group& group = meeting.group;
    for (int member = 0; member < count(group); ++member) messenger_.send(group[member], pieces[member]);
    std::vector<Array> received;
    for (int member = 0; member < count(group); ++member) {
      const Array message = messenger_.receive(group[member], meeting.name);
      if (message.type.bytes() != expected[member].bytes()) {
        throw Rejection("{}: rank {} sends {} bytes to rank {}, which expects {}", meeting.name,
                        group[member], message.type.bytes(), messenger_.rank(), expected[member].bytes());
      }
      received.push_back({expected[member], message.storage});
    }
    messenger_.flush(meeting.name);
    return received;
  }

  Array reduce_scatter(const Meeting& meeting, const std::vector<Array>& pieces,
                       const Reduction& reduction) override {
    return combine(exchange(meeting, pieces, std::vector(pieces.size(), pieces[meeting.position].type)),
                   reduction);
  }

  /// A reduce-scatter and then an all-gather: each member reduces one stretch, and sends it to the rest.
  Array all_reduce(const Meeting& meeting, const Array& part, const Reduction& reduction) override {
    std::vector<Array> stretches;
    std::vector<TensorType> types;
    for (int member = 0; member < count(meeting.group); ++member) {
      const int64_t first = share_start(meeting.group, member, part.elements());
      types.push_back({{share_start(meeting.group, member + 1, part.elements()) - first}, part.type.dtype});
      stretches.push_back({types.back(), {part.storage, part.data() + first * size_of(part.type.dtype)}});
    }
    const Array mine = reduce_scatter(meeting, stretches, reduction);
    Array result = Array::allocate(part.type);
    std::byte* target = result.data();
    for (const Array& piece : exchange(meeting, std::vector(types.size(), mine), types))
      target = std::copy_n(piece.data(), piece.type.bytes(), target);
    return result;
  }

 private:
  Messenger& messenger_;
};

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

void Collectives::exchange_rows(const RowExchange& rows, const Array& in, const Array& out,
                                const std::vector<int64_t>& table) {
  for (const auto& [sends, receives] : rows.rounds(table)) {
    std::vector<Array> pieces;
    std::vector<TensorType> expected;
    for (int member = 0; member < count(rows.group); ++member) {
      pieces.push_back(
          {{{sends[member].bytes}, DType::uint8}, {in.storage, in.data() + sends[member].offset}});
      expected.push_back({{receives[member].bytes}, DType::uint8});
    }
    pieces = exchange({rows.group, rows.member, rows.name}, pieces, expected);
    for (int member = 0; member < count(rows.group); ++member)
      std::copy_n(pieces[member].data(), receives[member].bytes, out.data() + receives[member].offset);
  }
}

std::unique_ptr<Collectives> collectives_over(Messenger& messenger) {
  return std::make_unique<MessageCollectives>(messenger);
}

std::unique_ptr<Collectives> collectives_over(std::unique_ptr<symmetric::Communicator> communicator) {
  return std::make_unique<SymmetricCollectives>(std::move(communicator));
}

}  // namespace dtplan::runtime::cpu
