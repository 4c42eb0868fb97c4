#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

namespace dtplan::app {

/// Sends the log to stderr, as "dtplan: warning: ...". Standard output holds only results.
void log_to_stderr();
void log_verbosely();
/// Does nothing under --verbose.
void mute_warnings();

/// Only on a terminal, and only if NO_COLOR is unset or empty. The same goes for stderr.
bool stdout_has_colour();

/// For results.
void print(std::string_view text);
/// For when standard output is to hold a file, and nothing else.
void print_to_stderr();

/// In single quotes, as one word for sh or zsh.
std::string shell_quoted(std::string_view text);

/// From now on, a first Ctrl-C or SIGTERM only sets this flag. Another, a second or more later, ends
/// the process.
const std::atomic<bool>& stop_on_interrupt();

/// Once it has lived for a second, and only if stderr is a terminal, shows what is going on in one line.
class ProgressLine {
 public:
  explicit ProgressLine(std::string doing);
  ~ProgressLine();
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;

  void show(const std::string& doing);

 private:
  void redraw_until_done();

  std::mutex mutex_;
  std::condition_variable finished_;
  std::string doing_;
  bool is_done_ = false;
  std::thread thread_;
};

}  // namespace dtplan::app
