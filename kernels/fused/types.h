#pragma once

#include <cstdint>

/// How the elements that C++ has no type for are stored.
namespace dtplan::kernels {

struct Bool {
  uint8_t bits;
};
struct Float8E4M3 {
  uint8_t bits;
};
struct Float8E5M2 {
  uint8_t bits;
};
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

/// Neighbouring elements, which move in accesses of up to 16 bytes.
template <class T, int Lanes>
struct alignas(sizeof(T) * Lanes < 16 ? sizeof(T) * Lanes : 16) Pack {
  T at[Lanes];  // NOLINT(modernize-avoid-c-arrays): NVRTC has no standard library.
};

}  // namespace dtplan::kernels
