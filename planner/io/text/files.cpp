#include "planner/io/text/files.h"

#include <fcntl.h>
#include <iconv.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>

#include "planner/base/limits.h"
#include "planner/base/text.h"
#include "planner/base/units.h"
#include "planner/io/text/gzip.h"

namespace dtplan::io {
namespace {

namespace fs = std::filesystem;

constexpr size_t kChunk = size_t{1} << 18;
constexpr auto kTextLimit = static_cast<size_t>(limits::kJsonBytes);

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  ~Descriptor() {
    if (number_ >= 0) ::close(number_);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  int number() const { return number_; }
  bool write_all(std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = ::write(number_, bytes.data(), bytes.size());
      if (written < 0 && errno != EINTR) return false;
      bytes.remove_prefix(std::max<ssize_t>(written, 0));
    }
    return true;
  }

 private:
  int number_;
};

void read_into(std::string& contents, int file, size_t max_bytes) {
  while (contents.size() < max_bytes) {
    const size_t used = contents.size();
    contents.resize(used + std::min(kChunk, max_bytes - used));
    const ssize_t got = ::read(file, contents.data() + used, contents.size() - used);
    if (got < 0 && errno != EINTR) throw InputError("cannot read it: {}; name a file", std::strerror(errno));
    contents.resize(used + std::max<ssize_t>(got, 0));
    if (got == 0) break;
  }
}

int open_to_read(const Path& path) {
  const int file = path == kStandardInput ? ::dup(STDIN_FILENO) : ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) throw InputError("cannot open it: {}; check the path", std::strerror(errno));
  return file;
}

/// A nameless file that holds as much of a stream as has been asked for.
class Spool {
 public:
  explicit Spool(const Path& stream) : source_(open_to_read(stream)), copy_(std::tmpfile(), std::fclose) {
    if (!copy_) fail();
  }

  Path filled_to(size_t bytes) {
    for (std::string chunk; !has_ended_ && size_ < bytes; size_ += chunk.size()) {
      chunk.clear();
      read_into(chunk, source_.number(), kChunk);
      has_ended_ = chunk.size() < kChunk;
      if (std::fwrite(chunk.data(), 1, chunk.size(), copy_.get()) != chunk.size()) fail();
    }
    if (std::fflush(copy_.get()) != 0) fail();
    return fmt::format("/dev/fd/{}", ::fileno(copy_.get()));
  }

 private:
  [[noreturn]] static void fail() {
    throw MachineError("cannot keep a copy of a stream in /tmp: {}; name a file instead",
                       std::strerror(errno));
  }

  Descriptor source_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> copy_;
  size_t size_ = 0;
  bool has_ended_ = false;
};

/// Without a byte-order mark, JSON's first characters show the encoding, since they are ASCII.
const char* wide_encoding(std::string_view text) {
  using namespace std::string_view_literals;
  if (text.starts_with("\xff\xfe\0\0"sv) || text.starts_with("\0\0\xfe\xff"sv)) return "UTF-32";
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) return "UTF-16";
  if (text.starts_with("{\0"sv) && text.size() > 2 && text[2] != '\0') return "UTF-16LE";
  return text.starts_with("\0{"sv) ? "UTF-16BE" : nullptr;
}

std::string to_utf8(std::string wide, const char* encoding) {
  iconv_t opened = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(opened) == -1)
    throw InputError("it is in {}, which this machine cannot convert; save it as UTF-8", encoding);
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, iconv_close);
  std::string text(wide.size() * 2, '\0');
  char* in = wide.data();
  char* out = text.data();
  size_t in_left = wide.size();
  size_t out_left = text.size();
  if (iconv(converter.get(), &in, &in_left, &out, &out_left) == static_cast<size_t>(-1))
    throw InputError("it starts as {} but is not; save it as UTF-8", encoding);
  text.resize(text.size() - out_left);
  return text;
}

[[noreturn]] void fail_as_too_long() {
  throw InputError("it holds more than {} of text, the limit; check that it is the right file",
                   format_bytes(limits::kJsonBytes));
}

[[noreturn]] void fail_to_write(const Path& path, int cause) {
  const std::string message = fmt::format("cannot write {}: {}", path.string(), std::strerror(cause));
  if (cause == ENOSPC || cause == EDQUOT || cause == EIO || cause == EFBIG)
    throw MachineError("{}; free some space", message);
  throw InputError("{}; name a file in a folder that you can write to", message);
}

bool is_in_descriptor_folder(const Path& path) {
  std::error_code ignored;
  return fs::equivalent(path.parent_path(), "/dev/fd", ignored);
}

}  // namespace

bool is_there(const Path& path) {
  std::error_code ignored;
  return path == kStandardInput || fs::exists(path, ignored);
}

bool is_stream(const Path& path) {
  std::error_code ignored;
  return path == kStandardInput || path == "/dev/stdin" || path.parent_path() == "/dev/fd" ||
         fs::is_other(path, ignored);
}

bool is_same_file(const Path& one, const Path& other) {
  std::error_code ignored;
  return fs::is_regular_file(one, ignored) && fs::equivalent(one, other, ignored);
}

Path link_target(const Path& path) {
  constexpr int kMaxLinks = 40;  // Linux's own limit.
  Path target = path;
  std::error_code ignored;
  for (int links = 0; fs::is_symlink(target, ignored) && !is_in_descriptor_folder(target); ++links) {
    if (links == kMaxLinks) throw InputError("{} is a loop of symbolic links; name a file", path.string());
    target = target.parent_path() / fs::read_symlink(target, ignored);
  }
  return target;
}

std::optional<int> output_descriptor(const Path& path) {
  if (path == kStandardInput) return STDOUT_FILENO;
  const Path target = link_target(path);
  const int64_t number = parse_integer(target.filename().string()).value_or(-1);
  if (number < 0 || number > INT32_MAX || !is_in_descriptor_folder(target)) return std::nullopt;
  return static_cast<int>(number);
}

Path folder_of_output(const Path& path) {
  return output_descriptor(path) || is_stream(path) ? Path() : path.parent_path();
}

Path rereadable(const Path& path, size_t wanted_bytes) {
  static std::map<Path, Spool> spools;
  return is_stream(path) ? spools.try_emplace(path, path).first->second.filled_to(wanted_bytes) : path;
}

std::string relative_to(const Path& folder, const Path& path) {
  if (is_stream(path)) return std::string(kStandardInput);
  const Path base = fs::absolute(folder.empty() ? "." : folder);
  // The way that was typed holds in other checkouts too, where a symbolic link may lead elsewhere.
  const Path as_typed = fs::absolute(path).lexically_normal().lexically_proximate(base.lexically_normal());
  std::error_code ignored;
  const bool leads_there = fs::equivalent(base / as_typed, path, ignored);
  return (leads_there ? as_typed : fs::proximate(fs::absolute(path), base)).generic_string();
}

std::string read_file(const Path& path, size_t max_bytes) {
  const Descriptor file(open_to_read(rereadable(path, max_bytes)));
  std::string contents;
  if (struct stat status{}; ::fstat(file.number(), &status) == 0 && S_ISREG(status.st_mode))
    contents.reserve(std::min<size_t>(status.st_size, max_bytes) + kChunk);
  read_into(contents, file.number(), max_bytes);
  return contents;
}

std::string read_text(const Path& path) {
  std::error_code failed;
  if (fs::file_size(rereadable(path, kTextLimit + 1), failed) > kTextLimit && !failed) fail_as_too_long();
  std::string bytes = read_file(path, kTextLimit);
  if (is_gzip(bytes)) {
    std::optional<std::string> unpacked = gunzip(bytes, kTextLimit);
    if (!unpacked) fail_as_too_long();
    bytes = std::move(*unpacked);
  }
  if (const char* encoding = wide_encoding(bytes)) bytes = to_utf8(std::move(bytes), encoding);
  if (bytes.starts_with("\xef\xbb\xbf")) bytes.erase(0, 3);
  return bytes;
}

std::string read_start(const Path& path, int max_bytes) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file(gzopen(path.c_str(), "rbe"), gzclose);
  std::string start(max_bytes, '\0');
  start.resize(file ? std::max(0, gzread(file.get(), start.data(), max_bytes)) : 0);
  return start;
}

void write_text(const Path& path, std::string_view text) {
  if (lowercase(path.extension().string()) == ".gz") return write_atomically(path, gzip(text));
  write_atomically(path, text);
}

void write_atomically(const Path& path, std::string_view contents) {
  // Opening the name again would start at the top of a log that the shell appends to.
  if (const std::optional<int> descriptor = output_descriptor(path)) {
    std::fflush(stdout);
    const Descriptor stream(::dup(*descriptor));
    if (stream.number() < 0 || !stream.write_all(contents)) fail_to_write(path, errno);
    return;
  }
  struct stat old {};
  const bool exists = ::stat(path.c_str(), &old) == 0;
  // A pipe or a device holds nothing to lose, and must not be replaced.
  if (exists && !S_ISREG(old.st_mode)) {
    const Descriptor stream(::open(path.c_str(), O_WRONLY | O_CLOEXEC));
    if (stream.number() < 0 || !stream.write_all(contents)) fail_to_write(path, errno);
    return;
  }
  const Path target = link_target(path);
  const Path scratch = target.parent_path() / fmt::format(".dtplan-{}.tmp", ::getpid());
  ::unlink(scratch.c_str());
  const Descriptor file(::open(scratch.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (file.number() < 0) fail_to_write(path, errno);
  if (exists) ::fchmod(file.number(), old.st_mode & 0777);
  if (!file.write_all(contents) || ::fsync(file.number()) != 0 ||
      ::rename(scratch.c_str(), target.c_str()) != 0) {
    const int cause = errno;
    ::unlink(scratch.c_str());
    fail_to_write(path, cause);
  }
}

}  // namespace dtplan::io
