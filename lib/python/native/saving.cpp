// Blocking saves, background saves and the Manager.
#include "python/native/binding.hpp"

#include "base/failure.hpp"

namespace dscheckpoint::python {
namespace {

using Path = std::filesystem::path;

Deferred deferred_from(const std::vector<std::string>& names) {
  return {names.begin(), names.end()};
}

// Each tensor is (name, dtype, shape, memory), and each alias is (name, target).
void make_contents(Contents* self, const nb::list& tensors, const nb::list& aliases,
                   std::string state, Metadata metadata) {
  Contents contents{.metadata = std::move(metadata), .state = std::move(state)};
  contents.tensors.reserve(tensors.size());
  for (const nb::handle entry : tensors) {
    const DType dtype = parse_dtype(nb::cast<std::string_view>(entry[1])).value();
    auto shape = nb::cast<Shape>(entry[2]);
    Data data = data_from(entry[3], byte_size(dtype, shape));
    contents.tensors.push_back(
        {nb::cast<std::string>(entry[0]), dtype, std::move(shape), std::move(data)});
  }
  for (const nb::handle entry : aliases) {
    contents.aliases.push_back({nb::cast<std::string>(entry[0]), nb::cast<std::string>(entry[1])});
  }
  new (self) Contents(std::move(contents));
}

void make_options(SaveOptions* self, const IoOptions& io, bool overwrite, std::string_view compress,
                  bool verify, std::uint64_t shard_size, const std::optional<Path>& base) {
  const std::optional<Compression> compression = parse_compression(compress);
  if (!compression) refuse("compress is {}, and must be auto, none or zstd", quote(compress));
  new (self) SaveOptions{interruptible(io), overwrite,  verify,
                         *compression,      shard_size, base.value_or(Path())};
}

void make_manager(Manager* self, const Path& root, const SaveOptions& save, std::uint64_t keep_last,
                  std::uint64_t keep_every, std::uint64_t keep_best, bool higher_is_better,
                  bool incremental, std::uint64_t staging_bytes) {
  const auto warn = [](const std::string& message) {
    const nb::gil_scoped_acquire held;
    nb::module_::import_("dscheckpoint._errors").attr("warn")(to_python(message));
  };
  new (self) Manager(root, {.retention = {keep_last, keep_every, keep_best, higher_is_better},
                            .save = save,
                            .background = {staging_bytes, check_signals},
                            .incremental = incremental,
                            .on_warning = warn});
}

// `load` takes a Reader that lasts only for the call, and returns None or the damage that it met.
std::optional<std::uint64_t> restore_latest(Manager& manager, nb::handle load) {
  const nb::gil_scoped_release released;
  return manager.restore_latest([&](std::uint64_t /*step*/, const Reader& reader) {
    const nb::gil_scoped_acquire held;
    const nb::object damage = load(nb::cast(&reader, nb::rv_policy::reference));
    if (!damage.is_none()) fail(ErrorKind::damaged, nb::cast<std::string>(damage));
  });
}

} // namespace

void bind_saving(nb::module_& module) {
  using Released = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Contents>(module, "Contents").def("__init__", make_contents);
  nb::class_<SaveOptions>(module, "SaveOptions")
      .def("__init__", make_options, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none());

  module.def("save", [](const Contents& contents, const Path& path, const SaveOptions& options) {
    return to_python(without_gil([&] { return save(contents, path, options); }));
  });

  nb::class_<PendingSave>(module, "PendingSave")
      .def("captured", &PendingSave::captured)
      .def("done", &PendingSave::done)
      .def("fence", &PendingSave::fence, Released())
      .def("cancel", &PendingSave::cancel, Released())
      .def("wait", [](const PendingSave& self) {
        return to_python(without_gil([&] { return self.wait(); }));
      });

  nb::class_<BackgroundSaver>(module, "BackgroundSaver")
      .def("__init__",
           [](BackgroundSaver* self, std::uint64_t staging_bytes) {
             new (self) BackgroundSaver({staging_bytes, check_signals});
           })
      .def(
          "save",
          [](BackgroundSaver& self, Contents& contents, const Path& path,
             const SaveOptions& options, const std::vector<std::string>& deferred) {
            return self.save(std::move(contents), path, options, deferred_from(deferred));
          },
          Released())
      .def("check", &BackgroundSaver::check, Released())
      .def("wait", &BackgroundSaver::wait, Released());

  nb::class_<Manager>(module, "Manager")
      .def("__init__", make_manager)
      .def(
          "save",
          [](Manager& self, std::uint64_t step, const Contents& contents,
             std::optional<double> metric) {
            return to_python(without_gil([&] { return self.save(step, contents, metric); }));
          },
          nb::arg(), nb::arg(), nb::arg().none())
      .def(
          "save_async",
          [](Manager& self, std::uint64_t step, Contents& contents, std::optional<double> metric,
             const std::vector<std::string>& deferred) {
            return self.save_async(step, std::move(contents), metric, deferred_from(deferred));
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), Released())
      .def("restore_latest", restore_latest)
      .def("path_of", &Manager::path_of)
      .def("check", &Manager::check, Released())
      .def("wait", &Manager::wait, Released());
}

} // namespace dscheckpoint::python
