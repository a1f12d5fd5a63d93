// Blocking saves and background saves.
#include "python/native/binding.hpp"

#include "base/failure.hpp"

namespace dscheckpoint::python {
namespace {

using Path = std::filesystem::path;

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

} // namespace

void bind_saving(nb::module_& module) {
  nb::class_<SaveOptions>(module, "SaveOptions")
      .def("__init__", make_options, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg(), nb::arg().none())
      .def_rw("run", &SaveOptions::run, nb::arg().none());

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
            return self.save(std::move(contents), path, options,
                             {deferred.begin(), deferred.end()});
          },
          Released())
      .def("check", &BackgroundSaver::check, Released())
      .def("wait", &BackgroundSaver::wait, Released());
}

} // namespace dscheckpoint::python
