// verify, repair, seal, inspect and diff. Each gives the fields of a class in _results.py.
#include "base/secrets.hpp"
#include "base/text.hpp"
#include "python/native/binding.hpp"

namespace dscheckpoint::python {
namespace {

using Path = std::filesystem::path;

nb::dict report_to_python(const VerifyReport& report) {
  nb::dict out;
  out["faults"] = to_python(report.faults);
  out["tensor_count"] = report.tensor_count;
  out["shard_count"] = report.shard_count;
  out["blocks_checked"] = report.blocks_checked;
  out["bytes_checked"] = report.bytes_checked;
  out["repairable"] = report.repairable;
  out["edited"] = nb::tuple(nb::cast(report.edited));
  out["statistics"] = to_python(report.statistics);
  return out;
}

nb::dict verify_checkpoint(const Path& path, const IoOptions& options) {
  return report_to_python(without_gil([&] { return verify(path, interruptible(options)); }));
}

template <class Item, class Convert>
nb::tuple tuple_of(const std::vector<Item>& items, Convert convert) {
  nb::list all;
  for (const Item& item : items) all.append(convert(item));
  return nb::tuple(all);
}

nb::dict verdict_to_python(const Verdict& verdict) {
  nb::dict out = report_to_python(verdict.report);
  out["format"] = verdict.format;
  out["checksummed"] = verdict.checksummed;
  out["path"] = to_python(hide_secrets(to_utf8(verdict.path)));
  out["enclosed"] = verdict.enclosed;
  out["unchecked"] = to_python(verdict.unchecked);
  return out;
}

nb::tuple verify_files(const Path& path, const IoOptions& options, bool recursive, bool nonfinite,
                       bool strict) {
  std::vector<Verdict> verdicts;
  without_gil([&] {
    verify_paths({path}, {interruptible(options), recursive, nonfinite, 0, strict},
                 [&](const Verdict& each) { verdicts.push_back(each); });
  });
  return tuple_of(verdicts, verdict_to_python);
}

nb::dict seal_path(const Path& path, const IoOptions& options, std::optional<double> parity,
                   bool force) {
  const SealResult result = without_gil([&] {
    return seal(path, {interruptible(options), parity, force});
  });
  nb::dict out;
  out["renewed"] = result.renewed;
  out["file_count"] = result.file_count;
  out["tensor_count"] = result.tensor_count;
  out["content_bytes"] = result.content_bytes;
  out["seal_bytes"] = result.seal_bytes;
  out["statistics"] = to_python(result.statistics);
  return out;
}

nb::tuple type_to_python(DType dtype, const Shape& shape) {
  return nb::make_tuple(to_python(to_string(dtype)), nb::tuple(nb::cast(shape)));
}

nb::dict inspect_path(const Path& path, const IoOptions& options, bool digest) {
  const Inspection found = without_gil([&] {
    return inspect(path, {interruptible(options), digest, true});
  });
  nb::dict out;
  out["format"] = found.format;
  out["content_bytes"] = content_bytes(found.manifest);
  out["metadata"] = found.manifest.metadata;
  out["tensors"] = tuple_of(found.manifest.tensors, [](const TensorInfo& tensor) {
    return nb::make_tuple(to_python(tensor.name), type_to_python(tensor.dtype, tensor.shape));
  });
  out["values"] = tuple_of(found.values, [](const PlainValue& value) {
    return nb::make_tuple(to_python(value.name), to_python(value.text));
  });
  out["digest"] = found.digest;
  out["tensor_digests"] = found.tensor_digests;
  out["statistics"] = to_python(found.statistics);
  return out;
}

nb::dict difference_to_python(const TensorDifference& entry) {
  const auto side = [](const std::optional<TensorType>& type) -> nb::object {
    if (!type) return nb::none();
    return type_to_python(type->dtype, type->shape);
  };
  nb::dict out;
  out["name"] = to_python(entry.name);
  out["before"] = side(entry.before);
  out["after"] = side(entry.after);
  if (!entry.elements) return out;
  out["changed_count"] = entry.elements->changed_count;
  out["nonfinite_count"] = entry.elements->nonfinite_count;
  out["largest"] = entry.elements->largest;
  if (entry.elements->largest_at)
    out["largest_at"] = nb::tuple(nb::cast(*entry.elements->largest_at));
  return out;
}

nb::dict diff_paths(const Path& before, const Path& after, const IoOptions& options,
                    const std::vector<std::string>& only, bool values) {
  const DiffResult result = without_gil([&] {
    return diff(before, after, {interruptible(options), only, values});
  });
  nb::dict out;
  out["tensors"] = tuple_of(result.differences, difference_to_python);
  out["values"] = tuple_of(result.value_differences, [](const ValueDifference& entry) {
    return nb::make_tuple(to_python(entry.name), nb::make_tuple(entry.before, entry.after));
  });
  out["identical_count"] = result.identical_count;
  out["statistics"] = to_python(result.statistics);
  return out;
}

nb::dict repair_checkpoint(const Path& path, const std::vector<Path>& copies,
                           const IoOptions& options, bool force) {
  const RepairReport report = without_gil([&] {
    return repair(path, {interruptible(options), copies, force});
  });
  nb::dict out;
  out["faults"] = to_python(report.faults);
  out["repaired"] = nb::tuple(nb::cast(report.repaired));
  out["edited"] = nb::tuple(nb::cast(report.edited));
  nb::dict kept;
  for (const KeptFile& file : report.kept)
    kept[to_python(file.file)] = to_python(to_utf8(file.path));
  out["kept"] = kept;
  out["bytes_from_parity"] = report.bytes_from_parity;
  out["bytes_from_copies"] = report.bytes_from_copies;
  out["statistics"] = to_python(report.statistics);
  return out;
}

} // namespace

void bind_auditing(nb::module_& module) {
  module.def("verify", verify_checkpoint);
  module.def("verify_files", verify_files);
  module.def("repair", repair_checkpoint);
  module.def("seal", seal_path, nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  module.def("inspect", inspect_path);
  module.def("diff", diff_paths);
}

} // namespace dscheckpoint::python
