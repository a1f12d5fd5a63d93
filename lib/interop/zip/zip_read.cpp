#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/endian.hpp"
#include "interop/check/bad_download.hpp"
#include "interop/zip/zip.hpp"

#include <algorithm>
#include <cstring>
#include <minizip/unzip.h>
#include <unordered_set>

namespace dscheckpoint::zip {
namespace {

constexpr std::size_t max_entries = limits::max_tensors;
constexpr uLong longest_field_bytes = 1 << 16;
constexpr std::uint64_t max_deflate_ratio = 1032;

// The file as minizip sees it. minizip reads a byte at a time, and no exception may cross it.
class Stream {
public:
  explicit Stream(const interop::Region& file) : file_(file) {
    zlib_filefunc64_def calls{};
    calls.opaque = this;
    calls.zopen64_file = [](void* self, const void*, int) { return self; };
    calls.zclose_file = [](void*, void*) { return 0; };
    calls.zerror_file = [](void*, void*) { return 1; }; // asked only after a short read
    calls.ztell64_file = [](void* self, void*) -> ZPOS64_T { return of(self).position_; };
    calls.zseek64_file = [](void* self, void*, ZPOS64_T offset, int origin) {
      return of(self).seek(offset, origin);
    };
    calls.zread_file = [](void* self, void*, void* out, uLong size) {
      return of(self).read(static_cast<char*>(out), size);
    };
    archive_ = unzOpen2_64("", &calls);
  }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() {
    if (archive_ != nullptr) unzClose(archive_);
  }

  [[nodiscard]] unzFile archive() const { return archive_; }

  void throw_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

  // minizip shows where a local header lies only by going there. It is stopped at that point,
  // because reading the headers one after another would cost a round trip to storage for each.
  std::uint64_t header_offset() {
    halted_ = true;
    position_ = UINT64_MAX;
    static_cast<void>(unzOpenCurrentFile(archive_));
    halted_ = false;
    return position_;
  }

private:
  static Stream& of(void* self) { return *static_cast<Stream*>(self); }

  long seek(std::uint64_t offset, int origin) {
    if (origin == ZLIB_FILEFUNC_SEEK_CUR) offset += position_;
    if (origin == ZLIB_FILEFUNC_SEEK_END) offset += file_.size_bytes;
    position_ = offset;
    return halted_ ? -1 : 0;
  }

  uLong read(char* out, uLong size) noexcept {
    constexpr std::uint64_t window_bytes = 64 << 10;
    uLong done = 0;
    try {
      while (done < size && position_ < file_.size_bytes && !failure_) {
        if (position_ - window_offset_ >= window_.size()) {
          window_offset_ = round_down(position_, window_bytes);
          window_ = file_.read_text(window_offset_, window_bytes);
        }
        const std::size_t part = window_.copy(out + done, size - done, position_ - window_offset_);
        done += static_cast<uLong>(part);
        position_ += part;
      }
    } catch (...) {
      failure_ = std::current_exception();
    }
    return done;
  }

  const interop::Region& file_;
  std::uint64_t position_ = 0;
  std::uint64_t window_offset_ = 0;
  std::string window_;
  bool halted_ = false;
  std::exception_ptr failure_;
  unzFile archive_ = nullptr;
};

[[noreturn]] void fail_without_directory(const interop::Region& file) {
  const std::string start = file.read_text(0, 256);
  if (start.empty()) malformed("the file is empty, probably from a failed save or download");
  if (!start.starts_with(local_signature.substr(0, start.size()))) {
    interop::reject_bad_download(start);
    malformed("it neither starts nor ends as a zip archive does");
  }
  malformed("the zip directory at its end is missing or damaged; the file is probably truncated, "
            "by an unfinished save or download");
}

std::uint16_t field_at(std::string_view header, std::size_t offset) {
  return format::load<std::uint16_t>(bytes_of(header).data() + offset);
}

// minizip 1.1, which Debian 12 has, passes over the zip64 field where a long has 64 bits.
void apply_zip64_field(Entry& entry, std::string_view extra) {
  constexpr std::uint64_t marker = 0xFFFF'FFFF;
  if (std::max({entry.size_bytes, entry.stored_bytes, entry.header_offset}) != marker) return;
  while (extra.size() >= 4) {
    std::string_view body = extra.substr(4, field_at(extra, 2));
    const bool is_zip64 = field_at(extra, 0) == 1;
    extra.remove_prefix(4 + body.size());
    if (!is_zip64) continue;
    for (std::uint64_t* value : {&entry.size_bytes, &entry.stored_bytes, &entry.header_offset}) {
      if (*value != marker || body.size() < 8) continue;
      *value = format::load<std::uint64_t>(bytes_of(body).data());
      body.remove_prefix(8);
    }
    return;
  }
}

// `buffer` has room for a name and for the extra fields.
std::optional<Entry> current_entry(Stream& stream, std::string& buffer) {
  unz_file_info64 info{};
  char* extra = buffer.data() + longest_field_bytes;
  if (unzGetCurrentFileInfo64(stream.archive(), &info, buffer.data(), longest_field_bytes, extra,
                              longest_field_bytes, nullptr, 0) != UNZ_OK) {
    return std::nullopt;
  }
  Entry entry{.name = buffer.substr(0, info.size_filename),
              .header_offset = stream.header_offset(),
              .stored_bytes = info.compressed_size,
              .size_bytes = info.uncompressed_size,
              .crc = static_cast<std::uint32_t>(info.crc),
              .method = static_cast<std::uint16_t>(info.compression_method),
              .encrypted = (info.flag & 1) != 0};
  apply_zip64_field(entry, {extra, info.size_file_extra});
  return entry;
}

} // namespace

std::vector<Entry> read_directory(const interop::Region& file) {
  // minizip takes the end record at offset 0, which is all of an empty archive, for none.
  const std::string empty = encode_directory({}, 0);
  if (file.size_bytes == empty.size() && file.read_text(0, empty.size()) == empty) return {};

  Stream stream(file);
  stream.throw_failure();
  unz_global_info64 whole{};
  if (stream.archive() == nullptr || unzGetGlobalInfo64(stream.archive(), &whole) != UNZ_OK) {
    fail_without_directory(file);
  }
  std::vector<Entry> entries;
  std::string buffer(2 * longest_field_bytes, '\0');
  for (std::uint64_t i = 0; i < whole.number_entry; ++i) {
    check_limit("the count of zip entries", i + 1, max_entries);
    const int moved =
        i == 0 ? unzGoToFirstFile(stream.archive()) : unzGoToNextFile(stream.archive());
    std::optional<Entry> entry = moved == UNZ_OK ? current_entry(stream, buffer) : std::nullopt;
    stream.throw_failure();
    if (!entry)
      malformed("the zip directory is damaged at entry {} of {}", i + 1, whole.number_entry);
    entries.push_back(std::move(*entry));
  }
  std::ranges::stable_sort(entries, {}, &Entry::header_offset);
  // Else it is the directory of another archive, which this one holds or was joined to.
  if (entries.empty() || entries.front().header_offset != 0) {
    malformed("the zip directory does not describe the start of the file");
  }
  std::unordered_set<std::string_view> names;
  std::uint64_t end = file.size_bytes;
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    if (!names.insert(entry->name).second) {
      malformed("two zip entries are named {}", quote(entry->name));
    }
    entry->end_offset = end;
    end = std::min(end, entry->header_offset);
  }
  return entries;
}

std::uint64_t local_header_bytes(const Entry& entry) {
  const std::uint64_t size = local_fixed_bytes + entry.name.size();
  return fits(entry.header_offset, size, entry.end_offset) ? size : 0;
}

std::string_view first_name(std::string_view start) {
  if (start.size() < local_fixed_bytes || !start.starts_with(local_signature)) return {};
  return start.substr(local_fixed_bytes, field_at(start, 26));
}

void locate(Entry& entry, std::string_view local_header) {
  const std::string name = quote(entry.name);
  if (local_header.size() != local_fixed_bytes + entry.name.size() ||
      !local_header.starts_with(local_signature) || first_name(local_header) != entry.name ||
      field_at(local_header, 26) != entry.name.size() ||
      field_at(local_header, 8) != entry.method ||
      ((field_at(local_header, 6) & 1) != 0) != entry.encrypted) {
    malformed("the header of the entry {} does not match the zip directory", name);
  }
  if (entry.encrypted) refuse("the entry {} is encrypted", name);
  if (entry.method != 0 && entry.method != Z_DEFLATED) {
    refuse("the entry {} is compressed by method {}, and only deflate is supported", name,
           entry.method);
  }
  entry.data_offset = entry.header_offset + local_header.size() + field_at(local_header, 28);
  const bool plausible = entry.deflated()
                             ? entry.size_bytes / max_deflate_ratio <= entry.stored_bytes
                             : entry.size_bytes == entry.stored_bytes;
  if (!plausible || !fits(entry.data_offset, entry.stored_bytes, entry.end_offset)) {
    malformed("the entry {} does not have the size that the zip directory gives", name);
  }
}

Fault crc_fault(const Entry& entry, std::uint32_t actual) {
  return {.kind = ErrorKind::damaged,
          .cause = text("the entry {} has the CRC-32 {:08x}, not {:08x}", quote(entry.name), actual,
                        entry.crc),
          .operation = "check",
          .offset = entry.data_offset,
          .files = {entry.name},
          .advice = "Get another copy of the file"};
}

} // namespace dscheckpoint::zip
