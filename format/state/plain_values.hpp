// The numbers, strings and the like of a state.
#pragma once

#include "dscheckpoint/audit.hpp"
#include "format/json.hpp"

namespace dscheckpoint::state {

// How a key that is no string appears in a dotted name.
std::string key_text(const json::Value& key);

// `state` is a state tree, or any other JSON, or empty.
std::vector<PlainValue> plain_values(const std::string& state);

} // namespace dscheckpoint::state
