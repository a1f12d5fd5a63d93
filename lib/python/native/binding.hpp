// What the parts of the extension module share. The module is private to the Python package: it
// takes raw addresses, whose owners the package keeps alive.
#pragma once

#include "aio/fresh_memory.hpp"
#include "dscheckpoint/dscheckpoint.hpp"
#include "python/native/gil.hpp"

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

namespace dscheckpoint::python {

namespace nb = nanobind;

// `memory` is an address, an (address, element size, shape, strides in bytes) tuple, or a function
// of (offset, address, size) that moves those bytes itself. Such a function is only borrowed.
// On a GPU it is the pair of a cuda::Transfers and either of the first two.
Data data_from(nb::handle memory, std::uint64_t size_bytes);
// For a target it may also be [address] or [tuple], for memory that has never been touched; that
// joins `fresh`. {"widen": address} takes `size_bytes` of BF16 elements into an array of F32.
Target target_from(nb::handle memory, std::uint64_t size_bytes, aio::FreshMemory& fresh);
void bind_cuda(nb::module_& module);

// Raises a pending KeyboardInterrupt. The caller does not hold the GIL.
void check_signals();
// `options`, made to end an operation on Ctrl-C when it runs on the calling thread.
IoOptions interruptible(IoOptions options);

nb::str to_python(std::string_view value); // a path may hold bytes that are not UTF-8
nb::dict to_python(const Statistics& statistics);
nb::dict to_python(const SaveResult& result);
nb::list to_python(const std::vector<Fault>& faults);

// Python does not own the group, so a background thread can let go of it without the GIL.
struct SharedGroup {
  std::shared_ptr<Group> group;
};

// A Python function that the library runs returns None, or its failure as fault_of() describes it.
void throw_if_failed(nb::handle failure);
Fault fault_from(nb::handle failure);

void bind_groups(nb::module_& module);
void bind_contents(nb::module_& module);
void bind_saving(nb::module_& module);
void bind_runs(nb::module_& module);
void bind_auditing(nb::module_& module);
void bind_converting(nb::module_& module);
void bind_reading(nb::module_& module);
void bind_state_meter(nb::module_& module);
void bind_transfers(nb::module_& module);
void bind_obstore(nb::module_& module);
void bind_drafts(nb::module_& module);
// A Path, or text for a URL, which pathlib would spoil.
nb::object place_to_python(const std::filesystem::path& place);

void bind_paths(nb::module_& module);

} // namespace dscheckpoint::python
