#include "planner/io/graphs/pt2_archive.h"

#include <unzip.h>

#include <array>
#include <cstring>

#include "planner/base/limits.h"
#include "planner/base/log.h"
#include "planner/io/graphs/torch_export.h"
#include "planner/io/text/json.h"
#include "planner/io/text/json_text.h"

namespace dtplan::io {
namespace {

/// Where PyTorch kept the graph until 2.7, beside pickled weights.
const std::string kOldGraphName = "serialized_exported_program.json";
/// Up to this size, a weight may be far larger than the bytes that it is made from.
constexpr int64_t kSmallWeight = int64_t{1} << 26;

[[noreturn]] void fail_as_damaged() {
  throw InputError("the archive is cut short or damaged; copy or export it again");
}

unzFile open_zip(std::string_view bytes) {
  zlib_filefunc64_def functions;
  fill_fopen64_filefunc(&functions);
  functions.zopen64_file = [](void* /*opaque*/, const void* name, int /*mode*/) -> void* {
    const std::string_view view = *static_cast<const std::string_view*>(name);
    return ::fmemopen(const_cast<char*>(view.data()), view.size(), "rb");
  };
  return unzOpen2_64(&bytes, &functions);
}

Shape sizes_from(const Field& list) {
  Shape sizes;
  for (const Field& size : list.items()) sizes.push_back(size["as_int"].integer());
  return sizes;
}

/// Copies a strided tensor out of its storage.
Array unpack(const Field& meta, const std::string& storage) {
  TensorType type{sizes_from(meta["sizes"]), dtype_from_export(meta["dtype"].integer())};
  check_shape(type.shape);
  Shape strides = sizes_from(meta["strides"]);
  int64_t first = meta["storage_offset"]["as_int"].integer();
  if (is_complex_in_export(meta["dtype"].integer())) {  // It is read as pairs of reals.
    for (int64_t& stride : strides) stride = checked_mul(stride, 2);
    first = checked_mul(first, 2);
    strides.push_back(1);
    type.shape.push_back(2);
    check_shape(type.shape);
  }
  const int64_t width = size_of(type.dtype);
  if (type.bytes() == 0) return Array::allocate(type);
  int64_t last = first;
  bool is_sound = first >= 0 && strides.size() == type.shape.size();
  for (int dim = 0; is_sound && dim < type.rank(); ++dim) {
    is_sound = strides[dim] >= 0;
    last = checked_add(last, checked_mul(type.shape[dim] - 1, strides[dim]));
  }
  if (!is_sound || last >= static_cast<int64_t>(storage.size()) / width)
    meta.fail("the tensor reaches outside its file; export the model again");

  if (type.bytes() > std::max<int64_t>(kSmallWeight, std::ssize(storage)))
    meta.fail("the tensor is far larger than its file; make it contiguous, and export the model again");

  Array array = Array::allocate(type);
  if (strides == strides_of(type.shape)) {
    std::memcpy(array.data(), storage.data() + first * width, type.bytes());
    return array;
  }
  for (int64_t flat = 0, elements = array.elements(); flat < elements; ++flat) {
    int64_t source = first;
    int64_t rest = flat;
    for (int dim = type.rank() - 1; dim >= 0; rest /= type.shape[dim--])
      source += rest % type.shape[dim] * strides[dim];
    std::memcpy(array.data() + flat * width, storage.data() + source * width, width);
  }
  return array;
}

}  // namespace

bool Pt2Archive::is_archive(const Path& path) {
  std::error_code ignored;
  return (is_stream(path) || std::filesystem::is_regular_file(path, ignored)) &&
         FileBytes(path, 4).view().starts_with("PK\x03\x04");
}

Pt2Archive::Pt2Archive(const Path& path) : file_(path), zip_(open_zip(file_.view()), unzClose) {
  if (!zip_) fail_as_damaged();
  for (int status = unzGoToFirstFile(zip_.get()); status != UNZ_END_OF_LIST_OF_FILE;
       status = unzGoToNextFile(zip_.get())) {
    unz_file_info64 info{};
    unz64_file_pos position{};
    std::array<char, 1024> buffer{};
    if (status != UNZ_OK || unzGetFilePos64(zip_.get(), &position) != UNZ_OK ||
        unzGetCurrentFileInfo64(zip_.get(), &info, buffer.data(), buffer.size() - 1, nullptr, 0, nullptr,
                                0) != UNZ_OK) {
      fail_as_damaged();
    }
    std::string name = buffer.data();
    name.erase(0, name.find('/') + 1);
    entries_[name] = {position.pos_in_zip_directory, position.num_of_file, info.uncompressed_size,
                      info.compressed_size};
    if (model_.empty() && name.starts_with("models/") && name.ends_with(".json"))
      model_ = Path(name).stem().string();
  }
  if (model_.empty() && !entries_.contains(kOldGraphName))
    throw InputError("this zip has no models/model.json; write it with torch.export.save, not torch.save");
}

std::string Pt2Archive::read(const std::string& name, uint64_t max_bytes) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) throw InputError("the archive lacks {}; export the model again", name);
  const Entry& entry = found->second;
  if (entry.size > max_bytes)
    throw InputError("{} unpacks to {} bytes; the limit is {}; export the model again", name, entry.size,
                     max_bytes);
  const unz64_file_pos position{entry.directory_position, entry.number};
  if (unzGoToFilePos64(zip_.get(), &position) != UNZ_OK || unzOpenCurrentFile(zip_.get()) != UNZ_OK)
    fail_as_damaged();
  std::string contents;
  PackedJsonMeter meter(std::min(entry.packed_size, file_.view().size()));
  while (contents.size() < entry.size) {  // In steps, since the directory may claim more than there is.
    const auto wanted = static_cast<int>(std::min<uint64_t>(entry.size - contents.size(), 1 << 24));
    contents.resize(contents.size() + wanted);
    if (unzReadCurrentFile(zip_.get(), &contents[contents.size() - wanted], wanted) != wanted)
      fail_as_damaged();
    if (name.ends_with(".json")) meter.add(std::string_view(contents).substr(contents.size() - wanted));
  }
  if (unzCloseCurrentFile(zip_.get()) != UNZ_OK) fail_as_damaged();
  return contents;
}

std::string Pt2Archive::graph_json() const {
  return read(model_.empty() ? kOldGraphName : "models/" + model_ + ".json", limits::kJsonBytes);
}

void Pt2Archive::read_weights(const std::string& folder, NamedArrays& weights) const {
  std::string config_name = fmt::format("data/{0}/{1}_{0}_config.json", folder, model_);
  if (!entries_.contains(config_name)) return;
  at_place([&] { return config_name; },
           [&] {
             const Json config = parse_json(read(config_name, limits::kJsonBytes));
             for (const auto& [name, entry] : Field(config)["config"].members()) {
               if (entry.flag_or("use_pickle", false)) continue;
               const std::string file = fmt::format("data/{}/{}", folder, entry["path_name"].text());
               constexpr uint64_t kBestPacking = 100;  // Trained weights hardly compress; a zip bomb does.
               const uint64_t packed = entries_.contains(file) ? entries_.at(file).packed_size : 0;
               const std::string storage = read(
                   file,
                   std::max<uint64_t>(kSmallWeight, kBestPacking * std::min(packed, file_.view().size())));
               // A model exported on the meta device has empty files.
               if (!storage.empty()) weights.emplace(name, unpack(entry["tensor_meta"], storage));
             }
           });
}

bool Pt2Archive::has_only_pickled_weights() const {
  return model_.empty() || (entries_.contains("data/weights/" + model_ + ".pt") &&
                            !entries_.contains("data/weights/" + model_ + "_weights_config.json"));
}

NamedArrays Pt2Archive::weights() const {
  if (has_only_pickled_weights()) {
    logging::warn(
        "an export of PyTorch 2.8 or older has its weights in a pickle, which is never read; those that "
        "--inputs lacks are seeded");
  }
  NamedArrays all;
  read_weights("weights", all);
  read_weights("constants", all);
  return all;
}

}  // namespace dtplan::io
