// A range of a Source, which parsers read and cut up without knowing what lies behind it.
#pragma once

#include "dscheckpoint/save.hpp"

namespace dscheckpoint::interop {

struct Region {
  std::shared_ptr<const Source> source;
  std::uint64_t offset = 0;
  std::uint64_t size_bytes = 0;
  bool deflated = false; // a read costs as much as all that lies between it and an earlier one

  static Region holding(std::string bytes);

  // Both throw ErrorKind::damaged for a range that does not lie inside.
  [[nodiscard]] Region part(std::uint64_t start, std::uint64_t part_bytes) const;
  void read(std::uint64_t start, std::span<std::byte> out) const;

  // Fewer bytes where the region ends first.
  [[nodiscard]] std::string read_text(std::uint64_t start, std::uint64_t most_bytes) const;
  [[nodiscard]] Data data() const { return {source, offset, size_bytes}; }
};

} // namespace dscheckpoint::interop
