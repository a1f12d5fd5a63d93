// The Reader, verify, repair and the listing of a run.
#include "python/native/binding.hpp"

#include "checkpoint/read/pattern_set.hpp"

namespace dscheckpoint::python {
namespace {

using Path = std::filesystem::path;

// (dtype, shape, the name that holds its bytes), or None if there is no such tensor.
nb::object find_tensor(const Reader& reader, std::string_view name) {
  const TensorInfo* tensor = reader.find(name);
  if (tensor == nullptr) return nb::none();
  const TensorInfo& holder =
      tensor->alias_of ? reader.manifest().tensors[*tensor->alias_of] : *tensor;
  return nb::make_tuple(to_python(to_string(tensor->dtype)), nb::tuple(nb::cast(tensor->shape)),
                        to_python(holder.name));
}

nb::list tensor_names(const Reader& reader) {
  nb::list names;
  for (const TensorInfo& tensor : reader.manifest().tensors) names.append(to_python(tensor.name));
  return names;
}

// Each request is (name, memory, size in bytes, None or (start, shape)).
void read_tensors(const Reader& reader, const nb::list& requests) {
  aio::FreshMemory fresh;
  std::vector<TensorRead> reads;
  reads.reserve(requests.size());
  for (const nb::handle request : requests) {
    TensorRead& read = reads.emplace_back();
    read.name = nb::cast<std::string>(request[0]);
    read.target = target_from(request[1], nb::cast<std::uint64_t>(request[2]), fresh);
    const nb::object slice = request[3];
    if (!slice.is_none()) read.slice = Box{nb::cast<Shape>(slice[0]), nb::cast<Shape>(slice[1])};
  }
  without_gil([&] { reader.read(reads); });
}

nb::dict verify_checkpoint(const Path& path, const IoOptions& options) {
  const VerifyReport report = without_gil([&] { return verify(path, interruptible(options)); });
  nb::dict out;
  out["faults"] = to_python(report.faults);
  out["tensor_count"] = report.tensor_count;
  out["shard_count"] = report.shard_count;
  out["blocks_checked"] = report.blocks_checked;
  out["bytes_checked"] = report.bytes_checked;
  out["repairable"] = report.repairable;
  out["statistics"] = to_python(report.statistics);
  return out;
}

nb::dict repair_checkpoint(const Path& path, const std::vector<Path>& copies,
                           const IoOptions& options) {
  const RepairReport report = without_gil([&] {
    return repair(path, {interruptible(options), copies});
  });
  nb::dict out;
  out["faults"] = to_python(report.faults);
  out["repaired"] = nb::tuple(nb::cast(report.repaired));
  out["bytes_from_parity"] = report.bytes_from_parity;
  out["bytes_from_copies"] = report.bytes_from_copies;
  out["statistics"] = to_python(report.statistics);
  return out;
}

nb::list list_steps(const Path& root) {
  nb::list steps;
  for (const StepInfo& info : without_gil([&] { return list_run(root); })) {
    nb::dict out;
    out["step"] = info.step;
    out["path"] = info.path;
    out["status"] = to_string(info.status);
    out["owned"] = info.owned;
    out["metric"] = info.metric;
    steps.append(out);
  }
  return steps;
}

} // namespace

void bind_reading(nb::module_& module) {
  nb::class_<Reader>(module, "Reader")
      .def("__init__",
           [](Reader* self, const Path& path, const IoOptions& options) {
             new (self) Reader(without_gil([&] { return Reader(path, interruptible(options)); }));
           })
      .def("id", [](const Reader& self) { return self.manifest().id; })
      .def("names", tensor_names)
      .def("find", find_tensor)
      .def("state", [](const Reader& self) { return to_python(self.manifest().state); })
      .def("metadata", [](const Reader& self) { return self.manifest().metadata; })
      .def("read", read_tensors)
      .def("statistics", [](const Reader& self) { return to_python(self.statistics()); });
  nb::class_<checkpoint::PatternSet>(module, "PatternSet")
      .def(nb::init<std::vector<std::string>>())
      .def("match", &checkpoint::PatternSet::match)
      .def("first_unmatched", &checkpoint::PatternSet::first_unmatched);
  module.def("verify", verify_checkpoint);
  module.def("repair", repair_checkpoint);
  module.def("list_run", list_steps);
}

} // namespace dscheckpoint::python
