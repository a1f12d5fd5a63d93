// The numbers, strings and the like of a state.
#pragma once

#include "dscheckpoint/audit.hpp"

namespace dscheckpoint::state {

// `state` is a state tree, or any other JSON, or empty.
std::vector<PlainValue> plain_values(const std::string& state);

} // namespace dscheckpoint::state
