// Runs: the Manager, the run of a framework's adapter, and the list of a run's steps.
#include "python/native/binding.hpp"

#include "checkpoint/run/framework_run.hpp"
#include "interop/cover/cover.hpp"

namespace dscheckpoint::python {
namespace {

using checkpoint::FrameworkRun;

void warn(const std::string& message) {
  const HeldGil held;
  call_python(nb::module_::import_("dscheckpoint._errors").attr("warn"), to_python(message));
}

ManagerOptions run_options(const SaveOptions& save, const std::optional<aio::Path>& mirror,
                           const Retention& retention, const Pruning& pruning) {
  return {.retention = retention,
          .save = save,
          .background = {.on_wait = check_signals},
          .on_warning = warn,
          .mirror = mirror.value_or(aio::Path()),
          .pruning = pruning};
}

void make_manager(Manager* self, const aio::Path& root, const SaveOptions& save,
                  std::uint64_t keep_last, std::uint64_t keep_every, std::uint64_t keep_best,
                  bool higher_is_better, bool incremental, std::uint64_t staging_bytes,
                  const std::optional<aio::Path>& mirror, std::uint64_t mirror_keep_last,
                  const Pruning& pruning) {
  ManagerOptions options =
      run_options(save, mirror, {keep_last, keep_every, keep_best, higher_is_better}, pruning);
  options.background = {staging_bytes, check_signals};
  options.incremental = incremental;
  options.mirror_keep_last = mirror_keep_last;
  new (self) Manager(root, options);
}

// `load` takes a Reader that lasts only for the call.
std::optional<std::uint64_t> restore_step(Manager& manager, nb::handle load,
                                          std::optional<std::uint64_t> step, bool best,
                                          bool is_partial) {
  const ReleasedGil released;
  const Manager::Load call = [&](std::uint64_t /*step*/, const Reader& reader) {
    const HeldGil held;
    throw_if_failed(call_python(load, nb::cast(&reader, nb::rv_policy::reference)));
  };
  if (!step) return best ? manager.restore_best(call, is_partial) : manager.restore_latest(call);
  manager.restore(*step, call, is_partial);
  return step;
}

std::optional<aio::Path> resume_framework(FrameworkRun& run, nb::handle check,
                                          std::optional<std::uint64_t> step, bool from_mirror) {
  const ReleasedGil released;
  return run.resume({.step = step, .from_mirror = from_mirror}, [&](const aio::Path& folder) {
    const HeldGil held;
    throw_if_failed(call_python(check, nb::cast(folder)));
  });
}

void finish_mirror(const FrameworkRun& self) {
  try {
    self.run().wait_for_mirror();
  } catch (...) {
    self.run().stop_mirror();
    throw;
  }
}

nb::list list_steps(const aio::Path& root) {
  nb::list steps;
  for (const StepInfo& info : without_gil([&] { return list_run(root); })) {
    nb::dict out;
    out["step"] = info.step;
    out["path"] = place_to_python(info.path);
    out["status"] = to_string(info.status);
    out["owned"] = info.owned;
    out["metric"] = info.metric;
    out["superseded"] = info.superseded;
    out["pruned"] = nb::tuple(nb::cast(info.pruned));
    steps.append(out);
  }
  return steps;
}

// `check` takes a step's place, and returns None or its failure.
nb::object find_latest_step(const aio::Path& root, nb::handle check) {
  const auto use = [&](const StepInfo& step) {
    const HeldGil held;
    throw_if_failed(call_python(check, place_to_python(step.path)));
  };
  const IoOptions options = interruptible({});
  const auto found = without_gil([&] { return find_latest(root, use, warn, options); });
  return found ? place_to_python(found->path) : nb::none();
}

} // namespace

void bind_runs(nb::module_& module) {
  module.def("find_latest", find_latest_step);
  module.def("list_run", list_steps);
  module.def(
      "has_sealed_files",
      [](const aio::Path& folder) {
        aio::Context context{IoOptions{}};
        return interop::says_it_has_sealed_files(context, folder);
      },
      Released());

  nb::class_<Pruning>(module, "Pruning")
      .def("__init__",
           [](Pruning* self, const std::vector<std::string>& drop, std::uint64_t keep_whole) {
             new (self) Pruning{drop, keep_whole};
           });

  nb::class_<Manager>(module, "Manager")
      .def("__init__", make_manager, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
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
            return self.save_async(step, std::move(contents), metric,
                                   {deferred.begin(), deferred.end()});
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), Released())
      .def("restore", restore_step, nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("path_of", [](const Manager& self,
                         std::uint64_t step) { return place_to_python(self.path_of(step)); })
      .def("check", &Manager::check, Released())
      .def("wait", &Manager::wait, Released())
      .def("mirrored_step", &Manager::mirrored_step)
      .def("claim_mirror", &Manager::claim_mirror, Released())
      .def("wait_for_mirror", &Manager::wait_for_mirror, Released())
      .def("withdraw",
           [](Manager& self, nb::handle failure) {
             const Fault why = fault_from(failure);
             const ReleasedGil released;
             self.withdraw(why);
           })
      .def("stop_mirror", &Manager::stop_mirror, Released());

  const nb::class_<RunRecord> opaque(module, "RunRecord");

  nb::class_<FrameworkRun>(module, "FrameworkRun")
      .def(
          "__init__",
          [](FrameworkRun* self, const aio::Path& root, std::string_view prefix,
             const SaveOptions& save, std::uint64_t keep_last,
             const std::optional<aio::Path>& mirror, const Pruning& pruning) {
            new (self) FrameworkRun(root, prefix, run_options(save, mirror, {keep_last}, pruning));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("step_named",
           [](const FrameworkRun& self, const aio::Path& name) {
             return self.run().folder().naming().parse(to_utf8(name));
           })
      .def("resume", resume_framework, nb::arg(), nb::arg().none(), nb::arg())
      .def("is_superseded", &FrameworkRun::is_superseded, Released())
      .def("fetch", &FrameworkRun::fetch, Released())
      .def("start", &FrameworkRun::start, Released())
      .def("claim", &FrameworkRun::claim, Released())
      .def("mark_if_aside", &FrameworkRun::mark_if_aside, Released())
      .def("prepare", &FrameworkRun::prepare, Released())
      .def("note_committed", &FrameworkRun::note_committed, nb::arg().none(), Released())
      .def("delete_surplus", &FrameworkRun::delete_surplus, Released())
      .def(
          "send_to_mirror",
          [](const FrameworkRun& self, std::uint64_t step) { self.run().send_to_mirror(step); },
          Released())
      .def(
          "ancestors", [](const FrameworkRun& self) { return self.run().ancestors(); }, Released())
      .def(
          "note_saved",
          [](const FrameworkRun& self, const std::string& id, std::uint64_t stored_bytes) {
            if (self.run().team() != nullptr) self.run().team()->note_saved(id, stored_bytes);
          },
          Released())
      .def("tell_of_mirror", [](const FrameworkRun& self) { self.run().tell_of_mirror(); })
      .def("finish_mirror", finish_mirror, Released());
}

} // namespace dscheckpoint::python
