#include <algorithm>

#include "planner/base/arithmetic.h"
#include "runtime/cpu/collectives.h"
#include "runtime/host/combining.h"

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

  /// Each member reduces one stretch and sends it to the rest.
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

}  // namespace dtplan::runtime::cpu
