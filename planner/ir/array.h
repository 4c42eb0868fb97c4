#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>

#include "planner/ir/tensor_type.h"

namespace dtplan {

/// A tensor's elements, row-major and little-endian. Copies share them; they are written only when new.
struct Array {
  TensorType type;
  std::shared_ptr<std::byte> storage;

  /// In host memory, and uninitialised.
  static Array allocate(TensorType type) {
    auto* bytes = static_cast<std::byte*>(::operator new(type.bytes()));
    return {std::move(type),
            std::shared_ptr<std::byte>(bytes, [](std::byte* freed) { ::operator delete(freed); })};
  }

  std::byte* data() const { return storage.get(); }
  const Shape& shape() const { return type.shape; }
  int64_t elements() const { return element_count(type.shape); }
  Array reshaped(Shape shape) const { return {{std::move(shape), type.dtype}, storage}; }
};

using NamedArrays = std::map<std::string, Array>;

}  // namespace dtplan
