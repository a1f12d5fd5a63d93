// convert, average and prune, and the consolidation of a DeepSpeed tag.
#include "checkpoint/derive/derived_set.hpp"
#include "interop/conversion/zero.hpp"
#include "python/native/binding.hpp"

namespace dscheckpoint::python {
namespace {

void make_conversion(ConvertOptions* self, const IoOptions& io, bool overwrite,
                     const std::vector<std::string>& only, const std::string& strip_prefix,
                     std::uint64_t max_file_size_bytes, bool skip_unknown, const std::string& step,
                     const std::optional<std::string>& dtype, bool is_native, bool is_pretrained,
                     const std::optional<aio::Path>& config_from) {
  new (self) ConvertOptions{{interruptible(io), overwrite, only, strip_prefix, max_file_size_bytes},
                            skip_unknown,
                            step,
                            dtype ? std::optional(cast_dtype(*dtype)) : std::nullopt,
                            is_native       ? Layout::native
                            : is_pretrained ? Layout::pretrained
                                            : Layout::by_name,
                            config_from.value_or(aio::Path())};
}

nb::dict conversion_to_python(const ExportResult& result) {
  nb::list sources;
  for (const aio::Path& source : result.sources) sources.append(place_to_python(source));
  nb::dict out;
  out["tensor_count"] = result.tensor_count;
  out["size_bytes"] = result.size_bytes;
  out["sources"] = nb::tuple(sources);
  out["statistics"] = to_python(result.statistics);
  return out;
}

nb::dict prune_steps(const aio::Path& root, const std::vector<std::string>& drop,
                     std::uint64_t keep_whole, bool dry_run, const IoOptions& io) {
  const PruneResult result = without_gil([&] {
    PruneResult own = prune_run(root, {drop, keep_whole}, dry_run, interruptible(io));
    if (!own.faults.empty()) throw Error(std::move(own.faults));
    return own;
  });
  nb::dict steps;
  for (const PrunedStep& step : result.steps) steps[nb::int_(step.step)] = step.dropped_bytes;
  nb::dict out;
  out["dropped_bytes"] = steps;
  out["statistics"] = to_python(result.statistics);
  return out;
}

Reader open_consolidated(const aio::Path& tag, const IoOptions& io, bool excludes_frozen) {
  const auto open = [&](aio::Context& context) {
    const interop::Origin origin = interop::origin_at(context, store::locate(context, tag));
    return checkpoint::derived_set(
        context, interop::consolidate(interop::open_tag(context, origin), excludes_frozen));
  };
  return without_gil([&] { return checkpoint::make_reader(interruptible(io), open); });
}

} // namespace

void bind_converting(nb::module_& module) {
  nb::class_<ConvertOptions>(module, "ConvertOptions")
      .def("__init__", make_conversion, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("convert", [](const aio::Path& source, const aio::Path& destination,
                           const ConvertOptions& options) {
    return conversion_to_python(without_gil([&] { return convert(source, destination, options); }));
  });
  module.def("average", [](const std::vector<aio::Path>& sources, const aio::Path& destination,
                           const ConvertOptions& options, const std::vector<double>& weights,
                           std::uint64_t last) {
    return conversion_to_python(without_gil([&] {
      return average(sources, destination, {options, weights, last});
    }));
  });
  module.def("prune", prune_steps);
  module.def("open_consolidated", open_consolidated);
}

} // namespace dscheckpoint::python
