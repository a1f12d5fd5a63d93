#include "interop/region.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"

#include <algorithm>
#include <cstring>

namespace dscheckpoint::interop {
namespace {

class HeldBytes final : public Source {
public:
  explicit HeldBytes(std::string bytes) : bytes_(std::move(bytes)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    std::memcpy(out.data(), bytes_.data() + offset, out.size());
  }

private:
  std::string bytes_;
};

void check_inside(const Region& region, std::uint64_t start, std::uint64_t size_bytes) {
  if (!fits(start, size_bytes, region.size_bytes)) {
    malformed("it needs {} bytes at offset {}, and there are {} in all", size_bytes, start,
              region.size_bytes);
  }
}

} // namespace

Region Region::holding(std::string bytes) {
  const std::uint64_t size = bytes.size();
  return {std::make_shared<HeldBytes>(std::move(bytes)), 0, size};
}

Region Region::part(std::uint64_t start, std::uint64_t part_bytes) const {
  check_inside(*this, start, part_bytes);
  return {source, offset + start, part_bytes, deflated};
}

void Region::read(std::uint64_t start, std::span<std::byte> out) const {
  check_inside(*this, start, out.size());
  if (!out.empty()) source->read(offset + start, out);
}

std::string Region::read_text(std::uint64_t start, std::uint64_t most_bytes) const {
  if (start >= size_bytes) return {};
  std::string out(std::min(most_bytes, size_bytes - start), '\0');
  read(start, std::as_writable_bytes(std::span(out)));
  return out;
}

} // namespace dscheckpoint::interop
