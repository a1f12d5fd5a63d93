#include "base/failure.hpp"

#include "base/secrets.hpp"

#include <algorithm>

namespace dscheckpoint {
namespace {

std::string name_list(std::string_view noun, const std::vector<std::string>& names) {
  if (names.empty()) return {};
  constexpr std::size_t shown = 5;
  std::string out = text("; affects {}{} ", noun, names.size() == 1 ? "" : "s");
  for (std::size_t i = 0; i < std::min(names.size(), shown); ++i) {
    out += (i == 0 ? "" : ", ") + quote(names[i]);
  }
  if (names.size() > shown) out += text(" and {} more", names.size() - shown);
  return out;
}

// A cause may quote what the user typed, or the words of libcurl or of a server.
std::vector<Fault> without_secrets(std::vector<Fault> faults) {
  for (Fault& fault : faults) {
    for (std::string* part : {&fault.cause, &fault.path, &fault.advice})
      *part = hide_secrets(*part);
  }
  return faults;
}

std::string summarize(const std::vector<Fault>& faults) {
  std::string out = faults.at(0).describe();
  if (faults.size() > 1) out += text(" (and {})", counted(faults.size() - 1, "more failure"));
  return out;
}

} // namespace

std::string_view to_string(ErrorKind kind) {
  switch (kind) {
  case ErrorKind::damaged: return "damaged";
  case ErrorKind::usage: return "usage";
  case ErrorKind::exists: return "exists";
  case ErrorKind::incomplete: return "incomplete";
  case ErrorKind::io: return "io";
  case ErrorKind::interrupted: return "interrupted";
  case ErrorKind::flagged: return "flagged";
  }
  return "unknown";
}

std::string Fault::describe() const {
  std::string out = operation;
  if (!path.empty()) out += (out.empty() ? "" : " ") + path;
  if (offset) out += text(" at offset {}", *offset);
  out += (out.empty() ? "" : ": ") + cause;
  if (os_code != 0) out += text(" (OS error {})", os_code);
  if (bytes_expected && bytes_done) out += text("; {} of {} bytes", *bytes_done, *bytes_expected);
  out += name_list("tensor", tensors) + name_list("file", files);
  if (!advice.empty()) out += ". " + advice;
  return printable(hide_secrets(out));
}

Error::Error(Fault fault) : Error(std::vector<Fault>{std::move(fault)}) {}

Error::Error(ErrorKind kind, std::string cause)
    : Error(Fault{.kind = kind, .cause = std::move(cause)}) {}

Error::Error(std::vector<Fault> faults)
    : std::runtime_error(summarize(faults)),
      faults_(std::make_shared<const std::vector<Fault>>(without_secrets(std::move(faults)))) {}

void fail(ErrorKind kind, std::string cause) { throw Error(kind, std::move(cause)); }

void check_limit(std::string_view what, std::uint64_t value, std::uint64_t limit) {
  if (value > limit) refuse("{} is {}, over the limit of {}", what, value, limit);
}

} // namespace dscheckpoint
