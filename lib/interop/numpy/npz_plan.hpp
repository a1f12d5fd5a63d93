// Where each tensor goes in a .npz file. No I/O.
#pragma once

#include "interop/export/export_plan.hpp"

namespace dscheckpoint::interop {

// `tensors` come with the names that they get there.
OutputFile plan_npz(const Manifest& manifest, const std::string& path,
                    const std::vector<NamedTensor>& tensors, std::vector<std::string>& warnings);

} // namespace dscheckpoint::interop
