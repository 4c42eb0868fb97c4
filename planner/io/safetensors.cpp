#include "planner/io/safetensors.h"

#include <array>
#include <bit>
#include <cstring>

#include "planner/io/graph_json.h"

namespace dtplan::io {
namespace {

static_assert(std::endian::native == std::endian::little, "the files' bytes are used as they are");

constexpr std::array<std::string_view, kDTypeCount> kTags = {
    "BOOL", "U8", "I8", "I16", "I32", "I64", "F8_E4M3", "F8_E5M2", "F16", "BF16", "F32", "F64"};

Array tensor_from(const Field& entry, std::string_view data) {
  const TensorType type = type_from_json(entry);
  const std::vector<int64_t> span = entry["data_offsets"].integers();
  if (span.size() != 2 || span[0] < 0 || span[1] < span[0] || span[1] > static_cast<int64_t>(data.size())) {
    entry.fail("its data_offsets lie outside the {} bytes of data; the file may be cut short", data.size());
  }
  if (span[1] - span[0] != type.bytes())
    entry.fail("{} takes {} bytes, not {}", to_string(type), type.bytes(), span[1] - span[0]);
  Array array = Array::allocate(type);
  std::memcpy(array.data(), data.data() + span[0], type.bytes());
  return array;
}

}  // namespace

NamedArrays read_safetensors(const Path& path) {
  return in_file(path, [&] {
    const std::string bytes = read_file(path);
    uint64_t header_size = 0;
    if (bytes.size() >= sizeof header_size) std::memcpy(&header_size, bytes.data(), sizeof header_size);
    if (header_size == 0 || header_size > bytes.size() - sizeof header_size) {
      throw InputError(
          "it is not a safetensors file, or it is cut short; write it with safetensors.torch.save_file");
    }
    const Json header = parse_json(bytes.substr(sizeof header_size, header_size));
    NamedArrays tensors;
    for (const auto& [name, entry] : Field(header).members()) {
      if (name != "__metadata__")
        tensors.emplace(name,
                        tensor_from(entry, std::string_view(bytes).substr(sizeof header_size + header_size)));
    }
    return tensors;
  });
}

void write_safetensors(const Path& path, const NamedArrays& tensors) {
  Json header = Json::object();
  int64_t offset = 0;
  for (const auto& [name, array] : tensors) {
    header[name] = {{"dtype", kTags[static_cast<int>(array.type.dtype)]},
                    {"shape", array.shape()},
                    {"data_offsets", {offset, offset + array.type.bytes()}}};
    offset += array.type.bytes();
  }
  std::string text = compact(header);
  text.append(-text.size() % 8, ' ');
  const auto size = std::bit_cast<std::array<char, 8>>(static_cast<uint64_t>(text.size()));
  text.insert(0, size.data(), size.size());
  for (const auto& [name, array] : tensors)
    text.append(reinterpret_cast<const char*>(array.data()), array.type.bytes());
  write_atomically(path, text);
}

}  // namespace dtplan::io
