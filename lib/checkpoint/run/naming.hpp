// How the steps of a run folder are named.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace dscheckpoint::checkpoint {

struct Naming {
  std::string_view prefix;
  // The file that the framework writes last when it saves a step without our adapter. If this is
  // empty, a folder counts as a step only if dscheckpoint has written to it.
  std::string_view last_file;

  // Whether these are a framework's names. Retention then deletes a step's whole folder with the
  // user's files, as the framework would, and a step without a run record counts as the run's own.
  [[nodiscard]] bool is_frameworks() const { return prefix != "step-"; }
  [[nodiscard]] std::string name_of(std::uint64_t step) const;
  [[nodiscard]] std::optional<std::uint64_t> parse(std::string_view name) const;
};

// The namings of the Manager, transformers.Trainer and Accelerate.
inline constexpr std::array namings{Naming{"step-", ""},
                                    Naming{"checkpoint-", "trainer_state.json"},
                                    Naming{"checkpoint_", "random_states_0.pkl"}};

} // namespace dscheckpoint::checkpoint
