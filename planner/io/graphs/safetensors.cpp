#include "planner/io/graphs/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "planner/base/log.h"
#include "planner/io/graphs/graph_json.h"

namespace dtplan::io {
namespace {

static_assert(std::endian::native == std::endian::little, "the files' bytes are used as they are");

constexpr std::array<std::string_view, kDTypeCount> kTags = {"BOOL",    "U8",  "U16",  "U32", "U64",
                                                             "I8",      "I16", "I32",  "I64", "F8_E4M3",
                                                             "F8_E5M2", "F16", "BF16", "F32", "F64"};

struct Entry {
  std::string name;
  TensorType type;
  int64_t offset;
  int unsigned_width;  ///< The bytes of an element in the file if it is a wide unsigned integer, and else 0.
};

int unsigned_width_of(std::string_view tag) {
  return tag == "U16" ? 2 : tag == "U32" ? 4 : tag == "U64" ? 8 : 0;
}

/// The tags that are read only as what the graph wants: wide unsigned, complex, and rare small floats.
bool is_foreign(std::string_view tag) {
  constexpr std::array<std::string_view, 5> kStarts = {"U", "C", "F4", "F6_", "F8_"};
  return (std::ranges::count(kTags, tag) == 0 || unsigned_width_of(tag) > 0) &&
         std::ranges::any_of(kStarts, [&](std::string_view start) { return tag.starts_with(start); });
}

TensorType converted_type(const Field& entry, DType wanted) {
  const std::string& tag = entry["dtype"].text();
  const bool is_pairs = tag == "C64" && wanted == DType::float32;
  if (!is_pairs && (unsigned_width_of(tag) == 0 || is_floating(wanted) || wanted == DType::boolean))
    entry.fail("it is {}, but the graph has it as {}; save it in that dtype", tag, to_string(wanted));
  TensorType type{entry["shape"].integers(), wanted};
  if (is_pairs) type.shape.push_back(2);
  entry["shape"].blame([&] { check_shape(type.shape); });
  return type;
}

void convert_unsigned(const Entry& entry, const char* source, Array& array) {
  const int width = size_of(entry.type.dtype);
  const int value_bits = 8 * width - (is_unsigned(entry.type.dtype) ? 0 : 1);
  for (int64_t index = 0, elements = array.elements(); index < elements; ++index) {
    uint64_t value = 0;
    std::memcpy(&value, source + index * entry.unsigned_width, entry.unsigned_width);
    if (value_bits < 64 && value >> value_bits != 0) {
      throw InputError("{}: {} does not fit the graph's {}; check the values, or widen that dtype",
                       entry.name, value, to_string(entry.type.dtype));
    }
    std::memcpy(array.data() + index * width, &value, width);
  }
}

std::vector<Entry> entries_of(const Json& header, int64_t data_bytes, const NamedDTypes& wanted) {
  std::vector<Entry> entries;
  int64_t total = 0;
  for (const auto& [name, entry] : Field(header).members()) {
    if (name == "__metadata__") continue;
    entry.allow_only({"dtype", "shape", "data_offsets"});
    const std::string& tag = entry["dtype"].text();
    if (is_foreign(tag) && !wanted.contains(name)) {
      logging::warn("'{}' is passed over: it is {}, and the graph has no tensor of that name", name, tag);
      continue;
    }
    const TensorType type = is_foreign(tag) ? converted_type(entry, wanted.at(name)) : type_from_json(entry);
    const int64_t bytes =
        unsigned_width_of(tag) > 0 ? element_count(type.shape) * unsigned_width_of(tag) : type.bytes();
    const std::vector<int64_t> span = entry["data_offsets"].integers();
    if (span.size() != 2 || span[0] < 0 || span[1] < span[0] || span[1] > data_bytes)
      entry.fail("its data_offsets lie outside the {} bytes of data; the file may be cut short", data_bytes);
    if (span[1] - span[0] != bytes)
      entry.fail("{} takes {} bytes, not {}; write the file again", to_string(type), bytes,
                 span[1] - span[0]);
    total += bytes;
    if (total > data_bytes) entry.fail("the tensors' data_offsets overlap; write the file again");
    entries.push_back({name, type, span[0], unsigned_width_of(tag)});
  }
  return entries;
}

}  // namespace

NamedDTypes input_dtypes(const Graph& graph) {
  NamedDTypes dtypes;
  for (const GraphInput& input : graph.inputs) {
    const Tensor& tensor = graph.tensors[input.tensor];
    dtypes[tensor.name] = dtypes[graph.label(input)] = tensor.type.dtype;
  }
  return dtypes;
}

NamedDTypes output_dtypes(const Graph& graph) {
  NamedDTypes dtypes;
  for (const GraphOutput& output : graph.outputs)
    dtypes[output.name] = graph.tensors[output.tensor].type.dtype;
  return dtypes;
}

NamedArrays read_safetensors_for(const Path& path, const NamedDTypes& wanted) {
  return in_file(path, [&] {
    uint64_t header_size = 0;
    FileBytes(path, sizeof header_size)
        .view()
        .copy(reinterpret_cast<char*>(&header_size), sizeof header_size);
    constexpr uint64_t kLongestHeader = 100'000'000;  // The format's own limit.
    const uint64_t data_start = sizeof header_size + header_size;
    const bool is_sound = header_size > 0 && header_size <= kLongestHeader;
    const FileBytes file(path, is_sound ? std::string::npos : 0);
    const std::string_view bytes = file.view();
    if (!is_sound || data_start > bytes.size()) {
      throw InputError(
          "it is not a safetensors file, or it is cut short; write it with safetensors.torch.save_file");
    }
    const Json header = parse_json(std::string(bytes.substr(sizeof header_size, header_size)));
    const std::vector<Entry> entries = entries_of(header, std::ssize(bytes.substr(data_start)), wanted);
    NamedArrays tensors;
    for (const Entry& entry : entries) {
      Array& array = tensors.emplace(entry.name, Array::allocate(entry.type)).first->second;
      const char* const source = bytes.data() + data_start + entry.offset;
      if (entry.unsigned_width > 0) {
        convert_unsigned(entry, source, array);
      } else if (entry.type.bytes() > 0) {
        std::memcpy(array.data(), source, entry.type.bytes());
      }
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
  std::string text =
      fmt::format("{}{}{}", kSavedRunMark, header.empty() ? "" : ",", compact(header).substr(1));
  text.append(-text.size() % 8, ' ');
  const auto size = std::bit_cast<std::array<char, 8>>(static_cast<uint64_t>(text.size()));
  text.insert(0, size.data(), size.size());
  for (const auto& [name, array] : tensors)
    text.append(reinterpret_cast<const char*>(array.data()), array.type.bytes());
  write_atomically(path, text);
}

}  // namespace dtplan::io
