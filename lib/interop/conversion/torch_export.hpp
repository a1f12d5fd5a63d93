// Plans exports whose files are torch files.
#pragma once

#include "interop/conversion/origin.hpp"
#include "interop/export/export.hpp"

namespace dscheckpoint::interop {

// The whole state as the one file `name`.
Export plan_torch_file(aio::Context& context, Derivation derivation, const std::string& name,
                       bool skips_unknown);

// What the framework would have written. `name` is for a framework that writes a single file.
Export plan_native(aio::Context& context, const Origin& origin, const std::string& name);

} // namespace dscheckpoint::interop
