// Blocking saves, background saves and the Manager.
#include "python/native/binding.hpp"

#include "base/failure.hpp"
#include "format/notes.hpp"

namespace dscheckpoint::python {
namespace {

using Path = std::filesystem::path;

Deferred deferred_from(const std::vector<std::string>& names) {
  return {names.begin(), names.end()};
}

void make_options(SaveOptions* self, const IoOptions& io, bool overwrite, std::string_view compress,
                  bool verify, std::uint64_t shard_size, const std::optional<Path>& base,
                  double parity, const SharedGroup* group) {
  const std::optional<Compression> compression = parse_compression(compress);
  if (!compression) refuse("compress is {}, and must be auto, none or zstd", quote(compress));
  new (self) SaveOptions{.io = interruptible(io),
                         .overwrite = overwrite,
                         .verify = verify,
                         .compression = *compression,
                         .shard_size_bytes = shard_size,
                         .base = base.value_or(Path()),
                         .parity = parity,
                         .group = group != nullptr ? group->group : nullptr};
}

void make_manager(Manager* self, const Path& root, const SaveOptions& save, std::uint64_t keep_last,
                  std::uint64_t keep_every, std::uint64_t keep_best, bool higher_is_better,
                  bool incremental, std::uint64_t staging_bytes, const std::optional<Path>& mirror,
                  std::uint64_t mirror_keep_last) {
  const auto warn = [](const std::string& message) {
    const HeldGil held;
    call_python(nb::module_::import_("dscheckpoint._errors").attr("warn"), to_python(message));
  };
  new (self) Manager(root, {.retention = {keep_last, keep_every, keep_best, higher_is_better},
                            .save = save,
                            .background = {staging_bytes, check_signals},
                            .incremental = incremental,
                            .on_warning = warn,
                            .mirror = mirror.value_or(Path()),
                            .mirror_keep_last = mirror_keep_last});
}

// `load` takes a Reader that lasts only for the call, and returns None, or the kind and the words
// of its failure.
std::optional<std::uint64_t> restore_latest(Manager& manager, nb::handle load) {
  const ReleasedGil released;
  return manager.restore_latest([&](std::uint64_t /*step*/, const Reader& reader) {
    const HeldGil held;
    const nb::object failure = call_python(load, nb::cast(&reader, nb::rv_policy::reference));
    if (failure.is_none()) return;
    fail(format::error_kind_named(nb::cast<std::string>(failure[0])),
         nb::cast<std::string>(failure[1]));
  });
}

} // namespace

void bind_saving(nb::module_& module) {
  nb::class_<SaveOptions>(module, "SaveOptions")
      .def("__init__", make_options, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg(), nb::arg().none());

  module.def("save", [](const Contents& contents, const Path& path, const SaveOptions& options) {
    return to_python(without_gil([&] { return save(contents, path, options); }));
  });

  nb::class_<PendingSave>(module, "PendingSave")
      .def("captured", &PendingSave::captured)
      .def("done", &PendingSave::done)
      .def("fence", &PendingSave::fence, Released())
      .def("cancel", &PendingSave::cancel, Released())
      .def("watch",
           [](const PendingSave& self) {
             return to_python(without_gil([&] { return self.watch(); }));
           })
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
      .def("__init__", make_manager, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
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
      .def("path_of", [](const Manager& self,
                         std::uint64_t step) { return place_to_python(self.path_of(step)); })
      .def("check", &Manager::check, Released())
      .def("wait", &Manager::wait, Released())
      .def("mirrored_step", &Manager::mirrored_step)
      .def("wait_for_mirror", &Manager::wait_for_mirror, Released())
      .def("stop_mirror", &Manager::stop_mirror, Released());
}

} // namespace dscheckpoint::python
