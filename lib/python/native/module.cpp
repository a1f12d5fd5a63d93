// The module itself, and the conversions of results and errors.
#include "python/native/binding.hpp"

#include "base/failure.hpp"
#include "format/placeholder.hpp"

#include <cstdio>
#include <cstdlib>

namespace dscheckpoint::python {
namespace {

nb::tuple to_tuple(const std::vector<std::string>& values) {
  nb::list out;
  for (const std::string& value : values) out.append(to_python(value));
  return nb::tuple(out);
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object raised =
        call_python(nb::module_::import_("dscheckpoint._errors").attr("from_native"),
                    to_python(error.what()), to_python(error.faults()));
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  }
}

// A background save has a thread that is not Python's, and shows none.
void show_progress(const Progress& progress) {
  if (PyGILState_GetThisThreadState() == nullptr) return;
  const HeldGil held;
  call_python(nb::module_::import_("dscheckpoint._progress").attr("report"), progress.phase,
              progress.bytes_done, progress.bytes_total);
}

void bind_options(nb::module_& module) {
  nb::class_<IoOptions>(module, "IoOptions")
      .def("__init__",
           [](IoOptions* self, std::string_view backend, std::size_t block_size,
              unsigned queue_depth, unsigned threads, bool direct_io, bool lock_memory,
              bool batch_submit, bool overlap) {
             const std::optional<Backend> chosen = parse_backend(backend);
             if (!chosen)
               refuse("the backend {} is not auto, uring, threads or iocp", quote(backend));
             new (self) IoOptions{*chosen,   block_size,  queue_depth,  threads,
                                  direct_io, lock_memory, batch_submit, overlap};
           })
      .def("show_progress", [](IoOptions& self) { self.on_progress = show_progress; })
      .def_rw("private_as", &IoOptions::private_as)
      .def_rw("read_ahead", &IoOptions::read_ahead)
      .def_rw("shared_reads", &IoOptions::shared_reads);
}

// Runs after the interpreter has been finalised, so every other exit handler has had its turn.
void exit_with_failure() {
  static_cast<void>(std::fflush(nullptr));
  std::_Exit(1);
}

} // namespace

void check_signals() {
  // Python handles signals on its main thread. Ours must not wait for the GIL to find that out.
  if (PyGILState_GetThisThreadState() == nullptr) return;
  const HeldGil held;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

IoOptions interruptible(IoOptions options) {
  options.cancellation = std::make_shared<CancellationToken>(check_signals);
  return options;
}

nb::str to_python(std::string_view value) {
  PyObject* decoded =
      PyUnicode_DecodeUTF8(value.data(), static_cast<Py_ssize_t>(value.size()), "surrogateescape");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

nb::dict to_python(const Statistics& statistics) {
  nb::dict out;
  out["backend"] = to_string(statistics.backend);
  out["direct_io"] = statistics.direct_io;
  out["memory_locked"] = statistics.memory_locked;
  out["bytes_read"] = statistics.bytes_read;
  out["bytes_written"] = statistics.bytes_written;
  out["transfers"] = statistics.transfers;
  out["short_transfers"] = statistics.short_transfers;
  out["retries"] = statistics.retries;
  out["fallbacks"] = to_tuple(statistics.fallbacks);
  out["warnings"] = to_tuple(statistics.warnings);
  return out;
}

nb::dict to_python(const SaveResult& result) {
  nb::dict out;
  out["id"] = result.id;
  out["tensor_count"] = result.tensor_count;
  out["shard_count"] = result.shard_count;
  out["content_bytes"] = result.content_bytes;
  out["stored_bytes"] = result.stored_bytes;
  out["reused_bytes"] = result.reused_bytes;
  out["seconds"] = result.seconds;
  out["statistics"] = to_python(result.statistics);
  return out;
}

nb::list to_python(const std::vector<Fault>& faults) {
  nb::list all;
  for (const Fault& fault : faults) {
    nb::dict out;
    out["kind"] = to_string(fault.kind);
    out["message"] = to_python(fault.describe());
    out["cause"] = to_python(fault.cause);
    out["operation"] = fault.operation;
    out["path"] = to_python(fault.path);
    out["offset"] = fault.offset;
    out["bytes_expected"] = fault.bytes_expected;
    out["bytes_done"] = fault.bytes_done;
    out["os_code"] = fault.os_code;
    out["tensors"] = to_tuple(fault.tensors);
    out["files"] = to_tuple(fault.files);
    out["advice"] = fault.advice;
    all.append(out);
  }
  return all;
}

} // namespace dscheckpoint::python

NB_MODULE(_native, module) {
  using namespace dscheckpoint;
  nanobind::set_leak_warnings(false); // a forked child lets go of its parent's savers on purpose
  nanobind::register_exception_translator(python::translate);
  python::bind_options(module);
  python::bind_cuda(module);
  python::bind_contents(module);
  python::bind_groups(module);
  python::bind_saving(module);
  python::bind_runs(module);
  python::bind_reading(module);
  python::bind_auditing(module);
  python::bind_converting(module);
  python::bind_state_meter(module);
  python::bind_transfers(module);
  python::bind_paths(module);
  python::bind_drafts(module);
  python::bind_obstore(module);
  module.attr("PLACEHOLDERS") =
      nanobind::make_tuple(format::placeholder_texts[0], format::placeholder_texts[1]);
  module.def("version", version);
  module.def("parse_size", parse_size);
  module.def("matches", matches);
  module.def("hold_other_threads", python::hold_other_threads);
  module.def("released_count", python::released_count);
  module.def("fail_at_exit", [] {
    if (Py_AtExit(python::exit_with_failure) != 0) python::exit_with_failure();
  });
}
