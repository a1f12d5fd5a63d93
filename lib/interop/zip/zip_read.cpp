// The zip reader: end records, central directory and local headers, as PKWARE's APPNOTE.TXT lays
// them out. Sizes and CRCs come from the directory alone, so data descriptors are never read.
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/crc32.hpp"
#include "format/endian.hpp"
#include "interop/check/bad_download.hpp"
#include "interop/zip/zip.hpp"

#include <algorithm>
#include <unordered_set>

namespace dscheckpoint::zip {
namespace {

constexpr std::size_t central_fixed_bytes = 46;
constexpr std::size_t end_fixed_bytes = 22;
constexpr std::size_t zip64_end_fixed_bytes = 56;
constexpr std::size_t zip64_locator_bytes = 20;
constexpr std::uint16_t encrypted_flag = 1;

// Whether `bytes` starts with the whole fixed part of a record, so that its fields can be read.
bool is_record(std::string_view bytes, std::string_view signature, std::size_t fixed_bytes) {
  return bytes.size() >= fixed_bytes && bytes.starts_with(signature);
}

template <class Integer> Integer field(std::string_view record, std::size_t offset) {
  if (!fits(offset, sizeof(Integer), record.size())) malformed("a zip record is cut short");
  return format::load<Integer>(bytes_of(record).data() + offset);
}
constexpr auto field_16 = field<std::uint16_t>;
constexpr auto field_32 = field<std::uint32_t>;
constexpr auto field_64 = field<std::uint64_t>;

// Serves many small reads from few large ones.
class Window {
public:
  explicit Window(const interop::Region& file) : file_(file) {}

  // Fewer bytes where the file ends first. They are valid until the next call.
  std::string_view read(std::uint64_t offset, std::uint64_t most_bytes) {
    if (offset < offset_ || !fits(offset - offset_, most_bytes, bytes_.size())) {
      bytes_ = file_.read_text(offset, std::max(most_bytes, window_bytes));
      offset_ = offset;
    }
    return std::string_view(bytes_).substr(offset - offset_, most_bytes);
  }

private:
  static constexpr std::uint64_t window_bytes = 64 << 10;

  const interop::Region& file_;
  std::uint64_t offset_ = 0;
  std::string bytes_;
};

// What the end record or its zip64 form says.
struct EndRecord {
  std::uint64_t offset = 0; // of the record itself
  bool single_disk = false;
  std::uint64_t entry_count = 0;
  std::uint64_t directory_bytes = 0;
  std::uint64_t directory_offset = 0;
};

std::optional<EndRecord> read_zip64_end(Window& window, std::string_view locator) {
  if (!is_record(locator, zip64_locator_signature, zip64_locator_bytes)) return std::nullopt;
  if (field_32(locator, 4) != 0 || field_32(locator, 16) != 1) return std::nullopt; // disk 0 of 1
  const std::uint64_t offset = field_64(locator, 8);
  const std::string_view record = window.read(offset, zip64_end_fixed_bytes);
  if (!is_record(record, zip64_end_signature, zip64_end_fixed_bytes)) return std::nullopt;
  // Both disk numbers are 0, and this disk has all of the entries.
  const bool single_disk =
      field_64(record, 16) == 0 && field_64(record, 24) == field_64(record, 32);
  return EndRecord{.offset = offset,
                   .single_disk = single_disk,
                   .entry_count = field_64(record, 32),
                   .directory_bytes = field_64(record, 40),
                   .directory_offset = field_64(record, 48)};
}

std::optional<EndRecord> read_plain_end(Window& window, std::uint64_t offset) {
  const std::string_view record = window.read(offset, end_fixed_bytes);
  if (!is_record(record, end_signature, end_fixed_bytes)) return std::nullopt;
  const bool single_disk = field_32(record, 4) == 0 && field_16(record, 8) == field_16(record, 10);
  return EndRecord{.offset = offset,
                   .single_disk = single_disk,
                   .entry_count = field_16(record, 10),
                   .directory_bytes = field_32(record, 12),
                   .directory_offset = field_32(record, 16)};
}

// A comment or padding may follow the end record, so it is searched for from the back. A zip64
// locator counts only directly before it: any other belongs to an archive inside or before this
// one.
std::optional<EndRecord> find_end(Window& window, std::uint64_t file_bytes) {
  constexpr std::uint64_t tail_bytes = zip64_locator_bytes + end_fixed_bytes + 0xFFFF;
  const std::uint64_t tail_offset = file_bytes - std::min(file_bytes, tail_bytes);
  const std::string tail(window.read(tail_offset, tail_bytes));
  const std::size_t at = tail.rfind(end_signature);
  if (at == std::string::npos) return std::nullopt;
  const std::optional<EndRecord> plain = read_plain_end(window, tail_offset + at);
  if (!plain || at < zip64_locator_bytes) return plain;
  const auto zip64 =
      read_zip64_end(window, std::string_view(tail).substr(at - zip64_locator_bytes));
  return zip64 ? zip64 : plain;
}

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

// Each extra field is an ID, a size and a body. The body of the zip64 field has 64 bits for each
// value whose own field holds the marker.
void apply_zip64_field(Entry& entry, std::string_view extra) {
  while (extra.size() >= 4) {
    const std::uint16_t id = field_16(extra, 0);
    std::string_view body = extra.substr(4, field_16(extra, 2));
    extra.remove_prefix(4 + body.size());
    if (id != zip64_field_id) continue;
    for (std::uint64_t* value : {&entry.size_bytes, &entry.stored_bytes, &entry.header_offset}) {
      if (*value != marker_32 || body.size() < 8) continue;
      *value = field_64(body, 0);
      body.remove_prefix(8);
    }
    return;
  }
}

// Moves `offset` on to the next central header.
std::optional<Entry> read_central_header(Window& window, std::uint64_t& offset) {
  const std::string_view header = window.read(offset, central_fixed_bytes);
  if (!is_record(header, central_signature, central_fixed_bytes)) return std::nullopt;
  Entry entry{.header_offset = field_32(header, 42),
              .stored_bytes = field_32(header, 20),
              .size_bytes = field_32(header, 24),
              .crc = field_32(header, 16),
              .method = field_16(header, 10),
              .encrypted = (field_16(header, 8) & encrypted_flag) != 0};
  const std::size_t name_bytes = field_16(header, 28);
  const std::size_t extra_bytes = field_16(header, 30);
  const std::size_t comment_bytes = field_16(header, 32);
  const std::string_view rest = window.read(offset + central_fixed_bytes, name_bytes + extra_bytes);
  if (rest.size() != name_bytes + extra_bytes) return std::nullopt;
  entry.name = rest.substr(0, name_bytes);
  apply_zip64_field(entry, rest.substr(name_bytes));
  offset += central_fixed_bytes + rest.size() + comment_bytes;
  return entry;
}

// The list grows only by headers that are really there, whatever count the end record claims.
std::vector<Entry> read_central_headers(Window& window, const EndRecord& end) {
  std::vector<Entry> entries;
  std::uint64_t offset = end.offset - end.directory_bytes;
  for (std::uint64_t number = 1; number <= end.entry_count; ++number) {
    check_limit("the count of zip entries", number, limits::max_tensors);
    std::optional<Entry> entry = read_central_header(window, offset);
    if (!entry)
      malformed("the zip directory is damaged at entry {} of {}", number, end.entry_count);
    entries.push_back(std::move(*entry));
  }
  return entries;
}

} // namespace

std::vector<Entry> read_directory(const interop::Region& file) {
  Window window(file);
  const std::string empty = encode_directory({}, 0);
  if (file.size_bytes == empty.size() && window.read(0, empty.size()) == empty) return {};

  const std::optional<EndRecord> end = find_end(window, file.size_bytes);
  if (!end || !end->single_disk ||
      !fits(end->directory_offset, end->directory_bytes, end->offset)) {
    fail_without_directory(file);
  }
  std::vector<Entry> entries = read_central_headers(window, *end);
  std::ranges::stable_sort(entries, {}, &Entry::header_offset);
  // Else it is the directory of another archive, which this one holds or was joined to.
  if (end->directory_offset + end->directory_bytes != end->offset || entries.empty() ||
      entries.front().header_offset != 0) {
    malformed("the zip directory does not describe the start of the file");
  }
  std::unordered_set<std::string_view> names;
  std::uint64_t next_offset = file.size_bytes;
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    if (!names.insert(entry->name).second) {
      malformed("two zip entries are named {}", quote(entry->name));
    }
    entry->end_offset = next_offset;
    next_offset = std::min(next_offset, entry->header_offset);
  }
  return entries;
}

std::uint64_t local_header_bytes(const Entry& entry) {
  const std::uint64_t size = local_fixed_bytes + entry.name.size();
  return fits(entry.header_offset, size, entry.end_offset) ? size : 0;
}

std::string_view first_name(std::string_view start) {
  if (!is_record(start, local_signature, local_fixed_bytes)) return {};
  return start.substr(local_fixed_bytes, field_16(start, 26));
}

void locate(Entry& entry, std::string_view local_header) {
  constexpr std::uint16_t deflate_method = 8;
  constexpr std::uint64_t max_deflate_ratio = 1032;
  const std::string name = quote(entry.name);
  if (!is_record(local_header, local_signature, local_fixed_bytes) ||
      local_header.substr(local_fixed_bytes) != entry.name ||
      field_16(local_header, 26) != entry.name.size() ||
      field_16(local_header, 8) != entry.method ||
      ((field_16(local_header, 6) & encrypted_flag) != 0) != entry.encrypted) {
    malformed("the header of the entry {} does not match the zip directory", name);
  }
  if (entry.encrypted) refuse("the entry {} is encrypted", name);
  if (entry.method != 0 && entry.method != deflate_method) {
    refuse("the entry {} is compressed by method {}, and only deflate is supported", name,
           entry.method);
  }
  const std::size_t extra_bytes = field_16(local_header, 28);
  entry.data_offset = entry.header_offset + local_header.size() + extra_bytes;
  const bool plausible = entry.deflated()
                             ? entry.size_bytes / max_deflate_ratio <= entry.stored_bytes
                             : entry.size_bytes == entry.stored_bytes;
  if (!plausible || !fits(entry.data_offset, entry.stored_bytes, entry.end_offset)) {
    malformed("the entry {} does not have the size that the zip directory gives", name);
  }
}

std::uint32_t crc_share_of(const Entry& entry, std::uint64_t offset,
                           std::span<const std::byte> bytes) {
  const std::uint64_t end = entry.data_offset + entry.size_bytes;
  const std::uint64_t from = std::max(offset, entry.data_offset);
  const std::uint64_t to = std::min(offset + bytes.size(), end);
  return from < to ? format::crc_share(bytes.subspan(from - offset, to - from), end - to) : 0;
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
