#include "dscheckpoint/options.hpp"

#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace dscheckpoint {
namespace {

// The bytes in a unit such as "", "k", "MiB" or "GB"; 0 if it is no unit.
std::uint64_t unit_bytes(std::string_view spelling) {
  std::string unit;
  for (const char letter : spelling) {
    if (letter != ' ') unit += letter >= 'A' && letter <= 'Z' ? char(letter - 'A' + 'a') : letter;
  }
  if (unit.empty() || unit == "b") return 1;
  const std::size_t power = std::string_view("kmgtp").find(unit.front());
  const std::string suffix = unit.substr(1);
  if (power == std::string_view::npos) return 0;
  if (!suffix.empty() && suffix != "b" && suffix != "i" && suffix != "ib") return 0;
  std::uint64_t bytes = 1;
  for (std::size_t i = 0; i <= power; ++i) bytes *= suffix == "b" ? 1000 : 1024;
  return bytes;
}

} // namespace

std::string_view version() { return DSCHECKPOINT_VERSION; }

std::string_view to_string(Backend backend) {
  switch (backend) {
  case Backend::automatic: return "auto";
  case Backend::uring: return "uring";
  case Backend::threads: return "threads";
  case Backend::iocp: return "iocp";
  }
  return "unknown";
}

std::optional<Backend> parse_backend(std::string_view name) {
  for (const auto backend : {Backend::automatic, Backend::uring, Backend::threads, Backend::iocp}) {
    if (to_string(backend) == name) return backend;
  }
  return std::nullopt;
}

std::uint64_t parse_size(std::string_view spelling) {
  std::uint64_t whole = 0;
  const auto parsed = std::from_chars(spelling.data(), spelling.data() + spelling.size(), whole);
  std::string_view rest = spelling.substr(static_cast<std::size_t>(parsed.ptr - spelling.data()));
  double fraction = 0;
  if (rest.starts_with('.')) {
    rest.remove_prefix(1);
    double place = 1;
    for (; !rest.empty() && rest.front() >= '0' && rest.front() <= '9'; rest.remove_prefix(1)) {
      place /= 10;
      fraction += place * (rest.front() - '0');
    }
  }
  const std::uint64_t unit = unit_bytes(rest);
  if (parsed.ec == std::errc::invalid_argument || unit == 0 || (unit == 1 && fraction > 0)) {
    refuse("{} is not a size; write it like 4096, 4M or 1GiB", quote(spelling));
  }
  if (parsed.ec != std::errc() || whole > limits::max_total_bytes / unit) {
    refuse("the size {} is too large", quote(spelling));
  }
  const auto part = std::llround(fraction * static_cast<double>(unit));
  return whole * unit + static_cast<std::uint64_t>(part);
}

} // namespace dscheckpoint
