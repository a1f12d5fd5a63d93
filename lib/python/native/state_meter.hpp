// Checks a Python state against the manifest's limits before it is encoded.
#pragma once

#include "python/native/binding.hpp"

namespace dscheckpoint::python {

void bind_state_meter(nb::module_& module);

} // namespace dscheckpoint::python
