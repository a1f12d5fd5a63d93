// An Orbax checkpoint: its commit, and the structure of its arrays. Their bytes have no checksum.
#pragma once

#include "interop/foreign.hpp"

namespace dscheckpoint::interop::orbax {

bool is_checkpoint(const aio::Path& folder, const std::vector<std::string>& sorted_names);
void check(aio::Context& context, const aio::Path& folder, Reading reading, ForeignReport& report);

} // namespace dscheckpoint::interop::orbax
