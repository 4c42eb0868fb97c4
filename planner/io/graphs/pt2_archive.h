#pragma once

#include <map>
#include <memory>
#include <string>

#include "planner/io/text/files.h"
#include "planner/ir/array.h"

namespace dtplan::io {

/// The zip file that torch.export.save writes. Its pickles are never read.
class Pt2Archive {
 public:
  static bool is_archive(const Path& path);
  explicit Pt2Archive(const Path& path);

  std::string graph_json() const;
  /// The parameters, buffers and constants, by dotted name.
  NamedArrays weights() const;

 private:
  struct Entry {
    uint64_t directory_position, number, size, packed_size;
  };
  std::string read(const std::string& name, uint64_t max_bytes) const;
  bool has_only_pickled_weights() const;
  void read_weights(const std::string& folder, NamedArrays& weights) const;

  FileBytes file_;
  std::unique_ptr<void, int (*)(void*)> zip_;
  std::map<std::string, Entry> entries_;  ///< By path below the root folder.
  std::string model_;                     ///< "model", in models/model.json; empty in the older layout.
};

}  // namespace dtplan::io
