#include "app/output/terminal.h"

#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "planner/io/text/escapes.h"

namespace dtplan::app {
namespace {

using Clock = std::chrono::steady_clock;

/// Writes to stderr, first wiping a progress line if one is showing.
void write_status(const std::string& text, bool is_progress) {
  static std::mutex mutex;
  static bool shows_progress = false;
  const std::lock_guard lock(mutex);
  const std::string line = (std::exchange(shows_progress, is_progress) ? "\r\033[K" : "") + text;
  std::fwrite(line.data(), 1, line.size(), stderr);
}

std::FILE*& results_stream() {
  static std::FILE* stream = stdout;
  return stream;
}

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

bool has_colour(int descriptor) {
  const auto variable = [](const char* name) {
    return std::string_view(std::getenv(name) != nullptr ? std::getenv(name) : "");
  };
  return ::isatty(descriptor) != 0 && variable("NO_COLOR").empty() && variable("TERM") != "dumb";
}

class StderrSink : public spdlog::sinks::base_sink<std::mutex> {
  void sink_it_(const spdlog::details::log_msg& message) override {
    std::string level = message.level == spdlog::level::warn ? "warning" : "error";
    if (has_colour(STDERR_FILENO))
      level = fmt::format("\033[1;{}m{}\033[0m", message.level == spdlog::level::warn ? 33 : 31, level);
    if (message.level < spdlog::level::warn) level = fmt::format("{:.3f} s", seconds_since(start_));
    write_status(fmt::format("dtplan: {}: {}\n", level,
                             io::printable({message.payload.data(), message.payload.size()})),
                 false);
  }
  void flush_() override {}

  Clock::time_point start_ = Clock::now();
};

}  // namespace

void log_to_stderr() {
  spdlog::set_default_logger(std::make_shared<spdlog::logger>("dtplan", std::make_shared<StderrSink>()));
}

void log_verbosely() { spdlog::set_level(spdlog::level::debug); }

void mute_warnings() {
  if (spdlog::get_level() > spdlog::level::debug) spdlog::set_level(spdlog::level::err);
}

bool stdout_has_colour() { return has_colour(::fileno(results_stream())); }

void print(std::string_view text) { std::fwrite(text.data(), 1, text.size(), results_stream()); }

void print_to_stderr() { results_stream() = stderr; }

std::string shell_quoted(std::string_view text) {
  std::string result = "'";
  for (const char letter : text) result += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return result + "'";
}

const std::atomic<bool>& stop_on_interrupt() {
  static std::atomic<bool> is_interrupted = false;
  static std::atomic<Clock::time_point> first_signal{};
  struct sigaction action {};
  // `timeout` and job schedulers signal both a process and its group, so two at once count as one.
  action.sa_handler = [](int signal) {
    constexpr std::chrono::seconds kSameRequest{1};
    Clock::time_point none{};
    first_signal.compare_exchange_strong(none, Clock::now());
    is_interrupted = true;
    if (Clock::now() - first_signal.load() < kSameRequest) return;
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  };
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM}) ::sigaction(signal, &action, nullptr);
  return is_interrupted;
}

ProgressLine::ProgressLine(std::string doing) : doing_(std::move(doing)) {
  if (::isatty(STDERR_FILENO) != 0) thread_ = std::thread([this] { redraw_until_done(); });
}

ProgressLine::~ProgressLine() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    is_done_ = true;
  }
  finished_.notify_one();
  thread_.join();
  write_status("", false);
}

void ProgressLine::show(const std::string& doing) {
  const std::lock_guard lock(mutex_);
  doing_ = doing;
}

void ProgressLine::redraw_until_done() {
  const Clock::time_point start = Clock::now();
  std::unique_lock lock(mutex_);
  for (std::chrono::milliseconds wait{1000}; !finished_.wait_for(lock, wait, [&] { return is_done_; });
       wait = std::chrono::milliseconds{100}) {
    write_status(fmt::format("{:.1f} s  {}", seconds_since(start), io::printable(doing_)), true);
  }
}

}  // namespace dtplan::app
