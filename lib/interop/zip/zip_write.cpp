// The records around stored entries. Each is encoded alone, as a load fills all entries at once.
#include "interop/zip/zip.hpp"

#include <algorithm>

namespace dscheckpoint::zip {
namespace {

constexpr std::uint64_t zip64_version = 45;
constexpr std::uint64_t plain_version = 20;

void put(std::string& out, std::uint64_t value, unsigned size_bytes) {
  for (unsigned i = 0; i < size_bytes; ++i) out += static_cast<char>(value >> (8 * i));
}

// The extra field with those values that their own fields cannot hold.
std::string zip64_field(std::initializer_list<std::uint64_t> values) {
  std::string body;
  for (const std::uint64_t value : values) {
    if (value >= marker_32) put(body, value, 8);
  }
  if (body.empty()) return body;
  std::string field;
  put(field, zip64_field_id, 2);
  put(field, body.size(), 2);
  return field + body;
}

// What the local and the central header have in common.
void put_description(std::string& out, const Entry& entry, const std::string& extra) {
  constexpr std::uint64_t name_is_utf8 = 1 << 11;
  constexpr std::uint64_t first_day = (1 << 5) | 1; // 1980-01-01, so that the output is repeatable
  put(out,
      std::max(entry.size_bytes, entry.header_offset) < marker_32 ? plain_version : zip64_version,
      2);
  put(out, name_is_utf8, 2);
  put(out, 0, 4); // stored, at midnight
  put(out, first_day, 2);
  put(out, entry.crc, 4);
  put(out, std::min(entry.size_bytes, marker_32), 4);
  put(out, std::min(entry.size_bytes, marker_32), 4);
  put(out, entry.name.size(), 2);
  put(out, extra.size(), 2);
}

void put_zip64_end(std::string& out, std::uint64_t count, std::uint64_t directory_offset) {
  const std::uint64_t directory_bytes = out.size();
  out += zip64_end_signature;
  put(out, 44, 8); // the rest of this record
  put(out, zip64_version, 2);
  put(out, zip64_version, 2);
  put(out, 0, 8); // disk numbers
  for (const std::uint64_t value : {count, count, directory_bytes, directory_offset}) {
    put(out, value, 8);
  }
  out += zip64_locator_signature;
  put(out, 0, 4);
  put(out, directory_offset + directory_bytes, 8);
  put(out, 1, 4); // disks
}

} // namespace

std::string encode_local_header(const Entry& entry) {
  std::string extra = zip64_field({entry.size_bytes, entry.size_bytes});
  if (entry.padding_bytes > 0) { // torch's own field
    extra += "FB";
    put(extra, entry.padding_bytes - 4U, 2);
    extra.append(entry.padding_bytes - 4U, 'Z');
  }
  std::string out(local_signature);
  put_description(out, entry, extra);
  return out + entry.name + extra;
}

std::string encode_directory(std::span<const Entry> entries, std::uint64_t directory_offset) {
  constexpr std::uint64_t made_on_unix = 3 << 8;
  constexpr std::uint64_t regular_file = 0100644;
  std::string out;
  for (const Entry& entry : entries) {
    const std::string extra =
        zip64_field({entry.size_bytes, entry.size_bytes, entry.header_offset});
    out += central_signature;
    put(out, made_on_unix | zip64_version, 2);
    put_description(out, entry, extra);
    put(out, 0, 6); // comment, disk and internal attributes
    put(out, regular_file << 16, 4);
    put(out, std::min(entry.header_offset, marker_32), 4);
    out += entry.name + extra;
  }
  const std::uint64_t count = entries.size();
  const std::uint64_t directory_bytes = out.size();
  if (count >= marker_16 || directory_offset + directory_bytes >= marker_32) {
    put_zip64_end(out, count, directory_offset);
  }
  out += end_signature;
  put(out, 0, 4); // disk numbers
  put(out, std::min(count, marker_16), 2);
  put(out, std::min(count, marker_16), 2);
  put(out, std::min(directory_bytes, marker_32), 4);
  put(out, std::min(directory_offset, marker_32), 4);
  put(out, 0, 2); // comment
  return out;
}

} // namespace dscheckpoint::zip
