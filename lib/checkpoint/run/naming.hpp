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
  // The file that the framework writes last when it saves a step by itself. If this is empty, a
  // folder without any file of ours is no step.
  std::string_view last_file;

  // A framework's step is a whole folder: retention deletes it with the user's files in it, as the
  // framework would, and a step without a run record counts as the run's own.
  [[nodiscard]] bool is_frameworks() const { return prefix != "step-"; }
  [[nodiscard]] std::string name_of(std::uint64_t step) const;
  [[nodiscard]] std::optional<std::uint64_t> parse(std::string_view name) const;
};

// Those of the Manager, of transformers.Trainer and of Accelerate.
inline constexpr std::array namings{Naming{"step-", ""},
                                    Naming{"checkpoint-", "trainer_state.json"},
                                    Naming{"checkpoint_", "random_states_0.pkl"}};

} // namespace dscheckpoint::checkpoint
