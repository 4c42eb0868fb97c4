#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace dtplan {

/// An error that users see. Its kind decides the process's exit status.
class Error : public std::runtime_error {
 public:
  Error(int exit_status, const std::string& message)
      : std::runtime_error(message), exit_status_(exit_status) {}
  int exit_status() const { return exit_status_; }
  void prefix(const std::string& place) {
    std::runtime_error::operator=(std::runtime_error(place + ": " + what()));
  }

 private:
  int exit_status_;
};

template <int Status>
class ErrorWithStatus : public Error {
 public:
  template <class... Args>
  explicit ErrorWithStatus(fmt::format_string<Args...> format, Args&&... args)
      : Error(Status, fmt::format(format, std::forward<Args>(args)...)) {}
};

/// The question was well put and the answer is no: nothing fits, or a plan is illegal.
using Rejection = ErrorWithStatus<1>;
/// A file or a flag is wrong.
using InputError = ErrorWithStatus<2>;
/// The machine lacks something: memory, a library, disk space.
using MachineError = ErrorWithStatus<3>;

/// No plan fits in the memory that was given.
class OutOfMemory : public Rejection {
 public:
  template <class... Args>
  OutOfMemory(int64_t least_bytes, fmt::format_string<Args...> format, Args&&... args)
      : Rejection(format, std::forward<Args>(args)...), least_bytes_(least_bytes) {}
  /// A memory limit that is sure to have a plan.
  int64_t least_bytes() const { return least_bytes_; }

 private:
  int64_t least_bytes_;
};

/// Runs `work`, and puts `place()` in front of the message of an InputError or Rejection from it.
template <class Place, class Work>
decltype(auto) at_place(Place&& place, Work&& work) {
  try {
    return work();
  } catch (InputError& error) {
    error.prefix(place());
    throw;
  } catch (Rejection& error) {
    error.prefix(place());
    throw;
  }
}

}  // namespace dtplan
