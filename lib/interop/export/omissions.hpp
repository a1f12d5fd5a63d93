// The parts of a state that an export cannot write.
#pragma once

#include "interop/export/export_plan.hpp"
#include "interop/open/open.hpp"

#include <set>

namespace dscheckpoint::interop {

// The first few of these names, in quotes.
std::string listed(const std::set<std::string>& names);

// A framework's adapter keeps the contents of a file such as optimizer.pt in the state, and saves a
// placeholder under that name. This removes the placeholders from the plan, with a
// warning.
void leave_out_placeholders(const TensorSet& source, ExportPlan& plan);

// Adds a warning that names the state's plain values, such as an optimizer's param_groups, since
// only tensors and files are exported. With patterns in `only`, it names just those that match.
void warn_of_plain_values(const Manifest& manifest, const std::vector<std::string>& only,
                          ExportPlan& plan);

} // namespace dscheckpoint::interop
