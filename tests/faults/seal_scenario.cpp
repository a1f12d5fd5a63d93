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

// Enough for a seal to give them no shards.
Tree many_small_files() {
  Tree files{{"data/", ""}, {"data/small/", ""}};
  for (char letter = 'A'; letter <= 'a'; ++letter) {
    files["data/small/" + std::to_string(letter)] = std::string(50, letter) + '\0';
  }
  return files;
}

Tree outside_the_seal(const Place& place) {
  Tree found = read_tree(*place.io.os, place.root);
  std::erase_if(found, [](const auto& file) {
    return file.first.find(".dscheckpoint-") != std::string::npos; // also a kept file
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

Scenario sealing_of(std::string name, const Tree& files, double parity) {
  const auto run = [=](const Place& place) {
    return seal(place.root / "data", {place.io, parity}).statistics;
  };
  const auto examine = [=](const Place& place) {
    if (outside_the_seal(place) != files) throw Wrong("a seal changed the user's files");
    const std::string_view status = verdict_on_data(place).status();
    // A power cut can undo part of a clean-up, and leave the manifest's backup without its marker.
    // That looks like a lost manifest, and still does not pass for a whole seal.
    if (parity > 0 && status == "damaged" &&
        !read_tree(*place.io.os, place.root).contains("data/.dscheckpoint-seal/manifest.json")) {
      return Holds::before;
    }
    if (status != "ok" && status != "incomplete") throw Wrong("the seal is " + std::string(status));
    return status == "ok" ? Holds::after : Holds::before;
  };
  return {.name = std::move(name),
          .start = files,
          .run = run,
          .observe = examine,
          .run_again = run,
          .has_tensors = false};
}

Tree sealed_with_parity(const Tree& files) {
  const auto disk = std::make_shared<SimulatedDisk>();
  write_tree(*disk, "/", files);
  seal("/data", {small_io(disk), 0.5});
  return read_tree(*disk, "/");
}

// `precious` is the content of a damaged file, which must be in some file at every moment.
Scenario mending_of(std::string name, const Tree& files, const Tree& damaged,
                    const std::string& precious) {
  Scenario scenario = repair_scenario();
  scenario.name = std::move(name);
  scenario.has_tensors = false;
  scenario.start = damaged;
  scenario.run = [](const Place& place) {
    const RepairReport report = repair(place.root / "data", {.io = place.io});
    if (!report.ok()) throw Error(report.faults);
    return report.statistics;
  };
  scenario.run_again = scenario.run;
  scenario.observe = [=](const Place& place) {
    const auto has_it = [&](const auto& file) { return file.second == precious; };
    if (std::ranges::none_of(read_tree(*place.io.os, place.root), has_it)) {
      throw Wrong("the content of a replaced file is gone");
    }
    const Verdict verdict = verdict_on_data(place);
    if (!verdict.ok() && !verdict.report.repairable) throw Wrong("it can no longer be repaired");
    if (!verdict.ok()) return Holds::before;
    return outside_the_seal(place) == files ? Holds::after : Holds::part_way;
  };
  return scenario;
}

} // namespace

Scenario seal_scenario() { return sealing_of("seal", users_files(), 0); }

Scenario small_seal_scenario() {
  Scenario scenario = sealing_of("seal of small files", many_small_files(), 0.5);
  scenario.uses_queue = false;
  return scenario;
}

Scenario lost_file_scenario() {
  Tree damaged = sealed_with_parity(users_files());
  damaged.erase("data/deep/other");
  const auto parity = std::ranges::find_if(
      damaged, [](const auto& file) { return file.first.ends_with(".parity"); });
  parity->second.at(0) ^= 1;
  return mending_of("repair of a seal's lost file", users_files(), damaged,
                    damaged.at("data/weight"));
}

Scenario small_repair_scenario() {
  Tree damaged = sealed_with_parity(many_small_files());
  damaged.erase("data/small/70");
  damaged.at("data/small/80").at(3) ^= 1;
  const auto pack = std::ranges::find_if(
      damaged, [](const auto& file) { return file.first.ends_with(".shard"); });
  pack->second.at(4096) ^= 1;
  Scenario scenario =
      mending_of("repair of small files", many_small_files(), damaged, damaged.at("data/small/80"));
  scenario.uses_queue = false;
  return scenario;
}

} // namespace dscheckpoint::testing
