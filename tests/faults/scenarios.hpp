// The operations under test. An entry added to the table in scenarios.cpp joins the fault sweep,
// the power cuts and the file systems that refuse things.
#pragma once

#include "faults/models.hpp"

namespace dscheckpoint::testing {

struct Place {
  Path root;
  IoOptions io;
};

// What a scenario's destination holds.
enum class Holds {
  before,
  part_way,    // neither, in a way that the operation documents for a run that was cut short
  unpublished, // the new checkpoint, whose sealed files are not yet all at their paths
  after,
};

// Every scenario goes from generation 1, or from nothing, to generation 2.
inline constexpr unsigned old_generation = 1;
inline constexpr unsigned new_generation = 2;
Holds judge(unsigned found, unsigned before); // throws Wrong for any other generation

struct Scenario {
  std::string name;
  Tree start;
  // Throws Error if the operation fails, and Wrong if it returns something wrong.
  std::function<Statistics(const Place&)> run;
  // Throws Wrong if the destination is broken. Empty if the operation only reads.
  std::function<Holds(const Place&)> observe = {};
  // What a user would run after a failure. It must succeed, and clear what was left behind.
  std::function<void(const Place&)> run_again = {};
  bool atomic = true; // false: a failure may leave the work part way, as with a plain file
  // A folder in which a failure costs only space or time, and so may end in a warning.
  std::string spare_folder = {};
  bool survives_reads = false; // what it cannot read it may read again, or rebuild
  bool has_tensors = true;
  bool uses_queue = true;           // false: plain calls, without direct I/O
  bool moves_old_files = false;     // and cannot move them back while a fault lasts
  bool only_deletes = false;        // so it syncs no file, and any failed call may leave litter
  bool needs_every_sync = true;     // false: it wraps a save, whose syncs other scenarios test
  bool counts_all_transfers = true; // false: it has inner operations with statistics of their own

  [[nodiscard]] bool writes() const { return static_cast<bool>(observe); }
  [[nodiscard]] bool can_spare(const Event& event) const {
    return !spare_folder.empty() && (event.path.filename() == spare_folder ||
                                     event.path.parent_path().filename() == spare_folder);
  }
};

Scenario repair_scenario();        // it needs ISA-L
Scenario sealed_repair_scenario(); // so does this
Scenario lost_file_scenario();     // and this
Scenario seal_scenario();
Scenario small_seal_scenario();   // it needs ISA-L
Scenario small_repair_scenario(); // so does this
Scenario covered_read_scenario();
std::vector<Scenario> conversion_scenarios();
std::vector<Scenario> run_scenarios();

const std::vector<Scenario>& scenarios();
const Scenario& scenario_named(std::string_view name);

// How a run ended: with statistics, with an Error, or with something that is never acceptable.
struct Ending {
  Statistics statistics;
  std::optional<Error> error;
  std::string wrong;

  [[nodiscard]] bool succeeded() const { return !error && wrong.empty(); }
  [[nodiscard]] std::string describe() const;
};

Ending attempt(const std::function<Statistics()>& work);

// What the destination holds, or nothing, with a finding, if it is broken.
std::optional<Holds> observe(const Scenario& scenario, const Place& place, Findings& findings);

} // namespace dscheckpoint::testing
