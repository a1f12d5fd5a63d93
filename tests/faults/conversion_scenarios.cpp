// The conversions that compute their bytes: to a torch file, and an average. Other suites check
// what they write, so here the output must only equal that of a run without faults.
#include "dscheckpoint/convert.hpp"
#include "faults/scenarios.hpp"
#include "faults/simulated_disk.hpp"

namespace dscheckpoint::testing {
namespace {

using Conversion =
    std::function<ExportResult(const Path& source, const Path& destination, const ConvertOptions&)>;

Scenario conversion_to(std::string name, const std::string& output, const Conversion& conversion) {
  Contents contents = model(new_generation).contents();
  for (TensorData& tensor : contents.tensors) {
    tensor.dtype = DType::bf16;
    tensor.shape[0] /= 2;
  }
  const auto run = [=](const Place& place, bool overwrite) {
    return conversion(place.root / "checkpoint", place.root / output, {{place.io, overwrite}})
        .statistics;
  };
  const auto disk = std::make_shared<SimulatedDisk>();
  save(contents, "/checkpoint", small_save(small_io(disk), false));
  const Tree start = read_tree(*disk, "/");
  run({"/", small_io(disk)}, false);
  const auto observe = [output, expected = read_tree(*disk, "/").at(output)](const Place& place) {
    const Tree tree = read_tree(*place.io.os, place.root);
    if (!tree.contains(output)) return Holds::before;
    if (tree.at(output) != expected) throw Wrong("the output holds wrong bytes");
    return Holds::after;
  };
  return {.name = std::move(name),
          .start = start,
          .run = [=](const Place& place) { return run(place, false); },
          .observe = observe,
          .run_again = [=](const Place& place) { run(place, true); },
          .needs_every_sync = false};
}

} // namespace

std::vector<Scenario> conversion_scenarios() {
  const auto of_two = [](const Path& source, const Path& destination,
                         const ConvertOptions& options) {
    return average({source, source}, destination, {options});
  };
  return {conversion_to("conversion to a torch file", "model.pt", convert),
          conversion_to("average", "mean.safetensors", of_two)};
}

} // namespace dscheckpoint::testing
