#include "planner/io/files.h"

#include <fcntl.h>
#include <iconv.h>
#include <sys/stat.h>
#include <unistd.h>
#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>

#include "planner/base/limits.h"

namespace dtplan::io {
namespace {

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

std::string gunzip(const std::string& packed) {
  z_stream stream{};
  if (inflateInit2(&stream, MAX_WBITS + 16) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_stream*)> cleanup(&stream, inflateEnd);
  stream.next_in = reinterpret_cast<const Bytef*>(packed.data());
  stream.avail_in = static_cast<uInt>(packed.size());
  std::string text;
  for (int status = Z_OK; status != Z_STREAM_END && text.size() <= kTextLimit;) {
    text.resize(text.size() + kChunk);
    stream.next_out = reinterpret_cast<Bytef*>(text.data() + text.size() - kChunk);
    stream.avail_out = kChunk;
    status = inflate(&stream, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END)
      throw InputError("the gzip data is cut short or damaged; copy the file again");
    text.resize(text.size() - stream.avail_out);
  }
  return text;
}

std::string from_utf16(std::string wide) {
  const std::unique_ptr<void, int (*)(iconv_t)> converter(iconv_open("UTF-8", "UTF-16"), iconv_close);
  std::string text(wide.size() * 2, '\0');
  char* in = wide.data();
  char* out = text.data();
  size_t in_left = wide.size();
  size_t out_left = text.size();
  if (iconv(converter.get(), &in, &in_left, &out, &out_left) == static_cast<size_t>(-1)) {
    throw InputError("it starts as UTF-16 but is not; save it as UTF-8");
  }
  text.resize(text.size() - out_left);
  return text;
}

[[noreturn]] void fail_to_write(const Path& path, int cause) {
  const std::string message = fmt::format("cannot write {}: {}", path.string(), std::strerror(cause));
  if (cause == ENOSPC || cause == EDQUOT || cause == EIO || cause == EFBIG)
    throw MachineError("{}; free some space", message);
  throw InputError("{}; name a file in a folder that you can write to", message);
}

}  // namespace

std::string read_file(const Path& path, size_t most_bytes) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (file.number() < 0) throw InputError("cannot open it: {}; check the path", std::strerror(errno));
  std::string contents;
  while (contents.size() < most_bytes) {
    const size_t used = contents.size();
    contents.resize(used + std::min(kChunk, most_bytes - used));
    const ssize_t got = ::read(file.number(), contents.data() + used, contents.size() - used);
    if (got < 0 && errno != EINTR) throw InputError("cannot read it: {}; name a file", std::strerror(errno));
    contents.resize(used + std::max<ssize_t>(got, 0));
    if (got == 0) break;
  }
  return contents;
}

std::string read_text(const Path& path) {
  std::string text = read_file(path, kTextLimit + 1);
  if (text.starts_with("\x1f\x8b")) text = gunzip(text);
  if (text.size() > kTextLimit) throw InputError("it holds more than 1 GiB of text, the limit");
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) text = from_utf16(std::move(text));
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  return text;
}

void write_atomically(const Path& path, std::string_view contents) {
  struct stat old {};
  const bool exists = ::stat(path.c_str(), &old) == 0;
  if (exists &&
      !S_ISREG(old.st_mode)) {  // A pipe or a device holds nothing to lose, and must not be replaced.
    const Descriptor stream(::open(path.c_str(), O_WRONLY | O_CLOEXEC));
    if (stream.number() < 0 || !stream.write_all(contents)) fail_to_write(path, errno);
    return;
  }
  const Path target = exists ? std::filesystem::canonical(path) : path;  // Writes through a symbolic link.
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
