// The one exception that the library throws, and the facts it carries.
#pragma once

#include "dscheckpoint/options.hpp"

#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace dscheckpoint {

enum class ErrorKind {
  damaged,     // checksum mismatch, truncated or missing shard, malformed file
  usage,       // wrong argument, unsupported input, over a limit
  exists,      // the destination is taken and overwriting was not asked for
  incomplete,  // no committed checkpoint there, or it was replaced while being read
  io,          // the operating system failed
  interrupted, // the caller asked to stop
  flagged,     // intact, but an audit found what it looked for: a NaN, a difference. Never thrown
};

std::string_view to_string(ErrorKind kind);

// One thing that went wrong. Fields that do not apply are empty.
struct Fault {
  ErrorKind kind = ErrorKind::usage;
  std::string cause;
  std::string operation; // the OS call or the step that failed
  std::string path;
  std::optional<std::uint64_t> offset;
  std::optional<std::uint64_t> bytes_expected;
  std::optional<std::uint64_t> bytes_done;
  int os_code = 0;                  // errno, or the Win32 error code
  std::vector<std::string> tensors; // the tensors that this fault affects
  std::vector<std::string> files;   // the attached files that it affects
  std::string advice;               // what to do next

  // All of the above on one line that is safe to print on a terminal.
  [[nodiscard]] std::string describe() const;
};

class Error : public std::runtime_error {
public:
  explicit Error(Fault fault);
  Error(ErrorKind kind, std::string cause);
  // `faults` is not empty. Its first entry is the one that stopped the work.
  explicit Error(std::vector<Fault> faults);

  [[nodiscard]] ErrorKind kind() const { return fault().kind; }
  [[nodiscard]] const Fault& fault() const { return faults_->front(); }
  [[nodiscard]] const std::vector<Fault>& faults() const { return *faults_; }
  // The statistics of a failed save or export, with its fallbacks and warnings. Otherwise null.
  [[nodiscard]] const Statistics* statistics() const { return statistics_.get(); }
  void set_statistics(const Statistics& value) {
    statistics_ = std::make_shared<Statistics>(value);
  }

private:
  std::shared_ptr<const Statistics> statistics_;
  std::shared_ptr<const std::vector<Fault>> faults_; // shared, so that copying cannot throw
};

} // namespace dscheckpoint
