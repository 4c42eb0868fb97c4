#include "planner/io/text/files.h"

#include <fcntl.h>
#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/stringbuffer.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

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
#include "planner/io/text/json_text.h"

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

[[noreturn]] void fail_to_read(int cause) {
  throw InputError("cannot read it: {}; name a file", std::strerror(cause));
}

int open_to_read(const Path& path) {
  const int file = path == kStandardInput ? ::dup(STDIN_FILENO) : ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) throw InputError("cannot open it: {}; check the path", std::strerror(errno));
  return file;
}

/// A stream can be read only once, but a command may come back to it, as `run` does for a .pt2's weights.
std::string_view stream_bytes(const Path& path, size_t wanted_bytes) {
  struct Stream {
    explicit Stream(const Path& source) : file(open_to_read(source)) {}
    Descriptor file;
    std::string bytes;
    bool has_ended = false;
  };
  static std::map<Path, Stream> streams;
  auto& [file, bytes, has_ended] = streams.try_emplace(path, path).first->second;
  for (std::string chunk(kChunk, '\0'); !has_ended && bytes.size() < wanted_bytes;) {
    const ssize_t got = ::read(file.number(), chunk.data(), kChunk);
    if (got < 0 && errno != EINTR) fail_to_read(errno);
    bytes.append(chunk, 0, std::max<ssize_t>(got, 0));
    has_ended = got == 0;
  }
  return bytes;
}

/// Finds the encoding by the byte-order mark, or else by the zero bytes among the first four (RFC 4627).
using Decoder = rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream>;

std::string to_utf8(std::string bytes) {
  if (const std::optional<size_t> start = utf8_start(bytes)) return std::move(bytes.erase(0, *start));
  rapidjson::MemoryStream source(bytes.data(), bytes.size());
  Decoder decoder(source);
  rapidjson::StringBuffer text;
  while (decoder.Peek() != 0 || source.Tell() < bytes.size()) {
    if (!rapidjson::Transcoder<rapidjson::AutoUTF<unsigned>, rapidjson::UTF8<>>::Transcode(decoder, text))
      throw InputError("it is binary, or damaged UTF-16 or UTF-32; check the file, or save it as UTF-8");
  }
  return {text.GetString(), text.GetSize()};
}

[[noreturn]] void fail_as_too_long() {
  throw InputError("it holds more than {} of text, the limit; check that it is the right file",
                   format_bytes(limits::kJsonBytes));
}

/// A long text is unpacked twice, first only to measure it, so that refusing a gzip bomb takes little memory.
std::string gunzip(std::string_view packed) {
  constexpr size_t kKeptOnTrust = size_t{1} << 25;  // The largest known export is 20 MB.
  GzipReader reader(packed);
  PackedJsonMeter meter(packed.size());
  std::string text;
  std::string chunk(kChunk, '\0');
  size_t size = 0;
  while (const size_t got = reader.read(chunk)) {
    size += got;
    meter.add({chunk.data(), got});
    if (size > kTextLimit) fail_as_too_long();
    if (size <= kKeptOnTrust) text.append(chunk, 0, got);
  }
  if (size > text.size()) {
    text.resize(size);
    GzipReader(packed).read(text);
  }
  return text;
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

std::string relative_to(const Path& folder, const Path& path) {
  if (is_stream(path)) return std::string(kStandardInput);
  const Path base = fs::absolute(folder.empty() ? "." : folder);
  // The way that was typed holds in other checkouts too, where a symbolic link may lead elsewhere.
  const Path as_typed = fs::absolute(path).lexically_normal().lexically_proximate(base.lexically_normal());
  std::error_code ignored;
  const bool leads_there = fs::equivalent(base / as_typed, path, ignored);
  return (leads_there ? as_typed : fs::proximate(fs::absolute(path), base)).generic_string();
}

FileBytes::FileBytes(const Path& path, size_t wanted_bytes) {
  if (is_stream(path)) {
    view_ = stream_bytes(path, wanted_bytes);
    return;
  }
  const Descriptor file(open_to_read(path));
  struct stat status {};
  if (::fstat(file.number(), &status) != 0) fail_to_read(errno);
  if (S_ISDIR(status.st_mode)) fail_to_read(EISDIR);
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return;
  void* const start = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (start == MAP_FAILED) fail_to_read(errno);
  mapping_.reset(start, [size](void* mapped) { ::munmap(mapped, size); });
  view_ = {static_cast<const char*>(start), size};
}

std::optional<size_t> utf8_start(std::string_view bytes) {
  rapidjson::MemoryStream source(bytes.data(), bytes.size());
  const Decoder decoder(source);
  if (decoder.GetType() != rapidjson::kUTF8) return std::nullopt;
  return decoder.HasBOM() ? 3 : 0;
}

std::string read_text(const Path& path) {
  const FileBytes file(path, kTextLimit + 1);
  if (file.view().size() > kTextLimit) fail_as_too_long();
  return to_utf8(is_gzip(file.view()) ? gunzip(file.view()) : std::string(file.view()));
}

std::string read_start(const Path& path, size_t max_bytes) {
  std::string start(max_bytes, '\0');
  start.resize(GzipReader(FileBytes(path).view()).read(start));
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
