// Sealing in place, and repairing what is sealed, as scenarios for the sweeps.
#include "faults/scenarios.hpp"
#include "faults/simulated_disk.hpp"

namespace dscheckpoint::testing {
namespace {

const Tree& users_files() {
  static const Tree files{{"data/", ""},
                          {"data/deep/", ""},
                          {"data/config.json", model(1).config},
                          {"data/deep/other", model(2).config},
                          {"data/weight", model(1).tensors.at("weight")}};
  return files;
}

Tree outside_the_seal(const Place& place) {
  Tree found = read_tree(*place.io.os, place.root);
  std::erase_if(found, [](const auto& file) {
    return file.first.find(".dscheckpoint-seal") != std::string::npos;
  });
  return found;
}

Verdict verdict_on_data(const Place& place) {
  std::optional<Verdict> first;
  verify_paths({place.root / "data"}, {place.io}, [&](const Verdict& each) {
    if (!first) first = each;
  });
  return first.value();
}

} // namespace

Scenario seal_scenario() {
  const auto run = [](const Place& place) {
    return seal(place.root / "data", {place.io}).statistics;
  };
  const auto examine = [](const Place& place) {
    if (outside_the_seal(place) != users_files()) throw Wrong("a seal changed the user's files");
    const std::string_view status = verdict_on_data(place).status();
    if (status != "ok" && status != "incomplete") throw Wrong("the seal is " + std::string(status));
    return status == "ok" ? Holds::after : Holds::before;
  };
  return {.name = "seal",
          .start = users_files(),
          .run = run,
          .observe = examine,
          .run_again = run,
          .has_tensors = false};
}

Scenario lost_file_scenario() {
  const auto disk = std::make_shared<SimulatedDisk>();
  write_tree(*disk, "/", users_files());
  seal("/data", {small_io(disk), 0.5});
  Tree damaged = read_tree(*disk, "/");
  damaged.erase("data/deep/other");
  const auto parity = std::ranges::find_if(
      damaged, [](const auto& file) { return file.first.ends_with(".parity"); });
  parity->second.at(0) ^= 1;
  Scenario scenario = repair_scenario();
  scenario.name = "repair of a seal's lost file";
  scenario.has_tensors = false;
  scenario.start = damaged;
  scenario.run = [](const Place& place) {
    const RepairReport report = repair(place.root / "data", {.io = place.io});
    if (!report.ok()) throw Error(report.faults);
    return report.statistics;
  };
  scenario.run_again = scenario.run;
  scenario.observe = [](const Place& place) {
    const Verdict verdict = verdict_on_data(place);
    if (!verdict.ok() && !verdict.report.repairable) throw Wrong("it can no longer be repaired");
    if (!verdict.ok()) return Holds::before;
    return outside_the_seal(place) == users_files() ? Holds::after : Holds::part_way;
  };
  return scenario;
}

} // namespace dscheckpoint::testing
