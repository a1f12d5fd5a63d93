// Trying, in a folder, each thing that a save there needs.
#pragma once

#include "dscheckpoint/error.hpp"

#include <filesystem>

namespace dscheckpoint::diagnostics {

struct Finding {
  enum class Verdict {
    ok,
    fallback, // saves work without it
    failed,
  };

  std::string check;
  Verdict verdict = Verdict::ok;
  std::string detail;
  std::optional<Fault> fault; // when it failed
};

std::string_view to_string(Finding::Verdict verdict);

// If `folder` does not exist yet, the nearest parent that does is examined. It is left as it was.
std::vector<Finding> examine(const std::filesystem::path& folder, std::uint64_t needed_bytes,
                             const IoOptions& options);

} // namespace dscheckpoint::diagnostics
