#include "store/object.hpp"

#include <algorithm>

namespace dscheckpoint::store {

std::string Object::read_start(std::uint64_t most_bytes) {
  std::string out(std::min(status().size_bytes, most_bytes), '\0');
  read(0, std::as_writable_bytes(std::span(out)));
  return out;
}

bool have_same_bytes(Object& one, Object& other) {
  const std::uint64_t size_bytes = one.status().size_bytes;
  if (size_bytes != other.status().size_bytes) return false;
  std::vector<std::byte> first;
  std::vector<std::byte> second;
  for (std::uint64_t offset = 0; offset < size_bytes && first == second; offset += first.size()) {
    first.resize(std::min<std::uint64_t>(8 << 20, size_bytes - offset));
    second.resize(first.size());
    one.read(offset, first);
    other.read(offset, second);
  }
  return first == second;
}

} // namespace dscheckpoint::store
