// Reading another program's file that a seal covers, as a scenario for the sweeps. A failure during
// the search for the seal must never be taken for its absence, which would let damage through.
#include "faults/scenarios.hpp"
#include "faults/simulated_disk.hpp"
#include "support/foreign_files.hpp"

namespace dscheckpoint::testing {
namespace {

// Larger than a file that a seal covers without a shard.
std::string covered_array() {
  std::string bytes;
  while (bytes.size() < 33 << 10) bytes += model(1).tensors.at("weight");
  return bytes.substr(0, 33 << 10);
}

Statistics read_sealed_file(const Place& place) {
  const Reader reader(place.root / "data" / "deep" / "array.npy", place.io);
  std::string found(covered_array().size(), '?');
  reader.read_into("value", found);
  if (found != covered_array()) throw Wrong("a sealed file gave wrong bytes");
  return reader.statistics();
}

} // namespace

Scenario covered_read_scenario() {
  const auto disk = std::make_shared<SimulatedDisk>();
  write_tree(
      *disk, "/",
      {{"data/", ""}, {"data/deep/", ""}, {"data/deep/array.npy", npy_file(covered_array())}});
  IoOptions io = small_io(disk);
  io.block_size_bytes = 16 << 10;
  seal("/data", {io});
  return {.name = "read of a sealed file",
          .start = read_tree(*disk, "/"),
          .run = read_sealed_file,
          .has_tensors = false};
}

} // namespace dscheckpoint::testing
