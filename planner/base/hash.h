#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <type_traits>
#include <unordered_map>

namespace dtplan {

/// Combines two hashes by multiply and xorshift. It is the same on every platform, unlike std::hash, so
/// results may depend on it.
constexpr uint64_t mix(uint64_t seed, uint64_t value) {
  uint64_t x = (std::rotl(seed, 23) ^ value) * 0x9e3779b97f4a7c15ULL + 0x632be59bd9b4e019ULL;
  x ^= x >> 32;
  x *= 0xd6e8feb86659fd93ULL;
  return x ^ (x >> 29);
}

/// Hashes integers, doubles, types with a `hash()` member, and nested ranges of those.
struct Hash {
  template <class T>
  uint64_t operator()(const T& value) const {
    if constexpr (std::is_integral_v<T>) {
      return static_cast<uint64_t>(value);
    } else if constexpr (std::is_same_v<T, double>) {
      return std::bit_cast<uint64_t>(value + 0.0);  // Adding zero makes -0 hash as the 0 that it equals.
    } else if constexpr (requires { value.hash(); }) {
      return value.hash();
    } else {
      uint64_t seed = 0;
      for (const auto& item : value) seed = mix(seed, (*this)(item));
      return seed;
    }
  }
};

template <class Key, class Value>
using HashMap = std::unordered_map<Key, Value, Hash>;

/// Returns `cache[key]`, calling `make()` the first time that `key` is seen.
template <class Map, class Make>
typename Map::mapped_type& memoized(Map& cache, const typename Map::key_type& key, Make&& make) {
  const auto found = cache.find(key);
  return found != cache.end() ? found->second : cache.emplace(key, make()).first->second;
}

}  // namespace dtplan
