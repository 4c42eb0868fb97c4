#pragma once

#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

#include "runtime/symmetric/communicator.h"

namespace dtplan::test {

using Bytes = std::vector<std::byte>;
using Counts = std::vector<int64_t>;
using runtime::Group;

template <class T>
Bytes bytes_of(const std::vector<T>& values) {
  const auto* first = reinterpret_cast<const std::byte*>(values.data());
  return {first, first + values.size() * sizeof(T)};
}

/// One rank's side of a scenario, on any device. All ranks draw the same numbers, so each knows what the
/// others hold and can work out the right answer by itself.
class Rig {
 public:
  static constexpr std::byte kUnwritten{0xA5};
  enum class Place : uint8_t { heap, outside };
  /// What the heap, and the memory outside it, must hold for messages of about `scale` bytes.
  static int64_t bytes_for(int64_t scale) { return 64 * scale + (1 << 20); }

  Rig(runtime::symmetric::Communicator& communicator, int world, std::byte* outside, int64_t scale,
      uint64_t seed)
      : comm(communicator),
        world(world),
        rank(communicator.rank()),
        scale(scale),
        outside_(outside),
        engine_(seed) {}

  int64_t below(int64_t bound) { return static_cast<int64_t>(engine_() % bound); }
  /// Often 0, and seldom round.
  int64_t size_up_to(int64_t most) { return below(4) == 0 ? 0 : below(most + 1); }
  Place any_place() { return below(2) == 0 ? Place::heap : Place::outside; }

  Bytes noise(int64_t bytes) {
    Bytes result(bytes);
    uint64_t state = engine_();
    for (std::byte& byte : result)
      byte = static_cast<std::byte>((state = state * 6364136223846793005U + 1) >> 56);
    return result;
  }
  /// Some for each member.
  std::vector<Bytes> noises(const Group& group, int64_t bytes) {
    std::vector<Bytes> result;
    for (size_t member = 0; member < group.size(); ++member) result.push_back(noise(bytes));
    return result;
  }

  /// This rank's team along one axis of a mesh of two, or the world.
  Group any_team() {
    int inner = 1 + static_cast<int>(below(world));
    while (world % inner != 0) ++inner;
    const bool along_inner = below(2) == 0 ? inner > 1 : inner == world;
    Group group;
    for (int other = 0; other < world; ++other) {
      if (along_inner ? other / inner == rank / inner : other % inner == rank % inner) group.push_back(other);
    }
    return group;
  }
  Group everyone() const {
    Group group;
    for (int other = 0; other < world; ++other) group.push_back(other);
    return group;
  }
  int position_in(const Group& group) const {
    return static_cast<int>(std::ranges::find(group, rank) - group.begin());
  }

  /// A buffer between two guards, at any multiple of `alignment`. In the heap, all ranks ask for one size.
  std::byte* buffer(Bytes contents, Place place, int alignment = 1) {
    const int64_t skew = below(2) * below(16 / alignment) * alignment;
    contents.insert(contents.begin(), kGuard, kUnwritten);
    contents.insert(contents.end(), kGuard, kUnwritten);
    const int64_t bytes = std::ssize(contents) + skew;
    std::byte* start = place == Place::heap ? allocated_.emplace_back(comm.allocate(bytes)) : outside_;
    if (place == Place::outside) outside_ += ceil_div(bytes, 16) * 16;
    comm.device().write(start + skew, contents.data(), std::ssize(contents));
    return start + skew + kGuard;
  }
  std::byte* blank(int64_t bytes, Place place = Place::outside, int alignment = 1) {
    return buffer(Bytes(bytes, kUnwritten), place, alignment);
  }
  int64_t* table(const Counts& counts) {
    return reinterpret_cast<int64_t*>(buffer(bytes_of(counts), Place::outside, 8));
  }

  Bytes read(const void* buffer, int64_t bytes) {
    comm.check();
    Bytes found(bytes + 2 * kGuard);
    comm.device().read(found.data(), static_cast<const std::byte*>(buffer) - kGuard, std::ssize(found));
    const auto is_intact = [](auto guard) { return std::count(guard, guard + kGuard, kUnwritten) == kGuard; };
    if (!is_intact(found.begin()) || !is_intact(found.end() - kGuard))
      throw Rejection("rank {} wrote outside a buffer of {} bytes", rank, bytes);
    return {found.begin() + kGuard, found.end() - kGuard};
  }

  void expect(std::string_view what, const void* buffer, const Bytes& wanted) {
    const Bytes found = read(buffer, std::ssize(wanted));
    if (found == wanted) return;
    throw Rejection("{} is wrong on rank {} of {}, first at byte {} of {}", what, rank, world,
                    std::ranges::mismatch(found, wanted).in1 - found.begin(), wanted.size());
  }

  /// `work`, or the check that follows it, must throw an error that has these words.
  template <class Work>
  void expect_error(std::string_view words, Work&& work) {
    try {
      work();
      comm.check();
    } catch (const Error& error) {
      if (std::string_view(error.what()).find(words) != std::string_view::npos) return;
      throw Rejection("rank {} wanted an error that says '{}', and got '{}'", rank, words, error.what());
    }
    throw Rejection("rank {} wanted an error that says '{}', and got none", rank, words);
  }

  void free_all() {
    for (std::byte* start : allocated_) comm.free(start);
    allocated_.clear();
  }

  runtime::symmetric::Communicator& comm;
  const int world, rank;
  const int64_t scale;

 private:
  static constexpr int64_t kGuard = 32;
  std::byte* outside_;
  std::vector<std::byte*> allocated_;
  std::mt19937_64 engine_;
};

/// Checks some operations against a plain reference, and throws if one is wrong.
struct Scenario {
  std::string_view name;
  void (*run)(Rig&);
};
std::vector<Scenario> transfer_scenarios();
std::vector<Scenario> variable_scenarios();
std::vector<Scenario> reduction_scenarios();

/// Runs all of them as one rank, for `seeds` seeds from `first_seed` on. Returns how many ran.
inline int run_scenarios(runtime::symmetric::Communicator& communicator, int world, std::byte* outside,
                         int64_t scale, uint64_t first_seed, int seeds) {
  int ran = 0;
  for (const auto& scenarios : {transfer_scenarios(), variable_scenarios(), reduction_scenarios()}) {
    for (const Scenario& scenario : scenarios) {
      for (uint64_t seed = first_seed; seed < first_seed + seeds; ++seed, ++ran) {
        Rig rig(communicator, world, outside, scale, seed);
        communicator.set_label(fmt::format("'{}', seed {}", scenario.name, seed));
        at_place([&] { return fmt::format("'{}', seed {}", scenario.name, seed); },
                 [&] { scenario.run(rig); });
        rig.free_all();
      }
    }
  }
  return ran;
}

}  // namespace dtplan::test
