#include "store/object.hpp"

#include <algorithm>

namespace dscheckpoint::store {

std::string Object::read_start(std::uint64_t most_bytes) {
  std::string out(std::min(status().size_bytes, most_bytes), '\0');
  read(0, std::as_writable_bytes(std::span(out)));
  return out;
}

} // namespace dscheckpoint::store
