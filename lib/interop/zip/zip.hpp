// Where the entries of a zip archive lie. Their bytes are read elsewhere, by many workers at once.
#pragma once

#include "base/failure.hpp"
#include "interop/region.hpp"

namespace dscheckpoint::zip {

inline constexpr std::string_view local_signature = "PK\x03\x04";
inline constexpr std::string_view central_signature = "PK\x01\x02";
inline constexpr std::string_view end_signature = "PK\x05\x06";
inline constexpr std::string_view zip64_end_signature = "PK\x06\x06";
inline constexpr std::string_view zip64_locator_signature = "PK\x06\x07";
inline constexpr std::size_t local_fixed_bytes = 30; // of a local header; the name follows
inline constexpr std::uint16_t zip64_field_id = 1;
inline constexpr std::uint64_t marker_16 = 0xFFFF; // "the value is in a zip64 record or field"
inline constexpr std::uint64_t marker_32 = 0xFFFF'FFFF;

struct Entry {
  std::string name;
  std::uint64_t header_offset = 0;
  std::uint64_t data_offset = 0; // known after locate()
  std::uint64_t end_offset = 0;  // of the room that it has: the next entry, or the end of the file
  std::uint64_t stored_bytes = 0;
  std::uint64_t size_bytes = 0;
  std::uint32_t crc = 0;
  std::uint16_t method = 0;
  bool encrypted = false;
  std::uint16_t padding_bytes =
      0; // for writing: the size of a field that aligns the data; 0, or 4 or more

  [[nodiscard]] bool deflated() const { return method != 0; }
};

// The entries in file order. Throws ErrorKind::damaged, naming the likely cause.
std::vector<Entry> read_directory(const interop::Region& file);

// How much locate() needs of what lies at the entry's header_offset.
std::uint64_t local_header_bytes(const Entry& entry);
// Checks an entry against its local header, and sets its data_offset.
void locate(Entry& entry, std::string_view local_header);

// The name in the local header that `start` begins with, or nothing.
std::string_view first_name(std::string_view start);

// What the file's `bytes` at `offset` add to the CRC of an entry that is located and not deflated.
std::uint32_t crc_share_of(const Entry& entry, std::uint64_t offset,
                           std::span<const std::byte> bytes);
Fault crc_fault(const Entry& entry, std::uint32_t actual);

// Runs `work`, and starts the cause of its errors with the entry's name unless they have it.
template <class Work> void about_entry(const Entry& entry, Work&& work) {
  amending(std::forward<Work>(work), [&](Fault& fault) {
    if (!fault.files.empty()) return;
    fault.cause = text("the entry {}: {}", quote(entry.name), fault.cause);
  });
}

// For writing stored entries. The sizes of both do not depend on the CRCs.
std::string encode_local_header(const Entry& entry);
std::string encode_directory(std::span<const Entry> entries, std::uint64_t directory_offset);

} // namespace dscheckpoint::zip
