// A verdict in words, for the terminal and for the page.
#pragma once

#include "app/report.hpp"
#include "dscheckpoint/audit.hpp"

#include <array>

namespace dscheckpoint::cli {

struct Status {
  std::string_view key;   // as Verdict::status() gives it
  std::string_view words; // in a summary
};

inline constexpr std::array<Status, 8> statuses{{{"ok", "ok"},
                                                 {"structure_only", "structure only"},
                                                 {"unchecked", "not checked"},
                                                 {"flagged", "flagged"},
                                                 {"damaged", "damaged"},
                                                 {"incomplete", "incomplete"},
                                                 {"io", "unreadable"},
                                                 {"usage", "unsupported"}}};

struct Outcome {
  std::string_view word;
  Tone tone;
  std::string details; // each after a comma
};

Outcome outcome_of(const Verdict& verdict);
// Whether it is a folder that is sound itself, and holds something that is not.
bool has_only_inner_faults(const Verdict& verdict);

} // namespace dscheckpoint::cli
