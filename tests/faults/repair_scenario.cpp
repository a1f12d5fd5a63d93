// A repair, as a scenario for the sweeps.
#include "faults/scenarios.hpp"
#include "faults/simulated_disk.hpp"

namespace dscheckpoint::testing {
namespace {

Tree saved_with_parity(const Contents& contents) {
  const auto disk = std::make_shared<SimulatedDisk>();
  SaveOptions options = small_save(small_io(disk), false);
  options.shard_size_bytes = 1 << 20;
  options.parity = 0.5;
  save(contents, "checkpoint", options);
  return read_tree(*disk, ".");
}

// The manifest is lost, and the shard and its parity each have a flipped bit.
Tree with_damage(Tree tree) {
  tree.erase("checkpoint/manifest.json");
  for (auto& [name, bytes] : tree) {
    if (name.ends_with(".shard") || name.ends_with(".parity")) bytes.at(5000) ^= 1;
  }
  return tree;
}

Statistics repair_checkpoint(const Place& place) {
  const RepairReport report = repair(place.root / "checkpoint", {.io = place.io});
  if (!report.ok()) throw Error(report.faults);
  return report.statistics;
}

Holds examine_repair(const Place& place, const Tree& damaged, const Tree& original) {
  Tree found = read_tree(*place.io.os, place.root);
  std::erase_if(found, [&](const auto& file) { return !original.contains(file.first); });
  if (found == original) return Holds::after;
  for (const auto& [name, bytes] : found) {
    const auto before = damaged.find(name);
    if (bytes != original.at(name) && (before == damaged.end() || bytes != before->second)) {
      throw Wrong("a file is neither as it was nor mended");
    }
  }
  if (!verify(place.root / "checkpoint", place.io).repairable) {
    throw Wrong("it can no longer be repaired");
  }
  return found == damaged ? Holds::before : Holds::part_way;
}

} // namespace

Scenario repair_scenario() {
  const Tree original = saved_with_parity(model(1).contents());
  const Tree damaged = with_damage(original);
  return Scenario{
      .name = "repair",
      .start = damaged,
      .run = repair_checkpoint,
      .observe = [=](const Place& place) { return examine_repair(place, damaged, original); },
      .run_again = repair_checkpoint,
      .atomic = false,
      .survives_reads = true};
}

Scenario sealed_repair_scenario() {
  Contents contents;
  const std::string& bytes = model(1).tensors.at("weight");
  contents.tensors.push_back({"weight", DType::u8, {bytes.size()}, {bytes.data(), bytes.size()}});
  contents.files.push_back({.path = "weight.bin", .tensors = {"weight"}, .sealed = true});
  const Tree original = saved_with_parity(contents);
  Tree damaged = original;
  damaged.at("checkpoint/weight.bin").at(5000) ^= 1;
  Scenario scenario = repair_scenario();
  scenario.name = "repair of a sealed file";
  scenario.start = damaged;
  scenario.observe = [=, &bytes](const Place& place) {
    const auto is_former = [&](const auto& file) {
      return file.second == damaged.at("checkpoint/weight.bin");
    };
    if (std::ranges::none_of(read_tree(*place.io.os, place.root), is_former)) {
      throw Wrong("the content of the replaced file is gone");
    }
    // The mended file may be waiting under its own name.
    const bool waiting = read_tree(*place.io.os, place.root).at("checkpoint/weight.bin") != bytes &&
                         verify(place.root / "checkpoint", place.io).ok();
    return waiting ? Holds::part_way : examine_repair(place, damaged, original);
  };
  return scenario;
}

} // namespace dscheckpoint::testing
