// Lays a state out as a DCP folder, in which each item has a file of its own.
#pragma once

#include "format/state/node.hpp"
#include "interop/dcp/dcp.hpp"

namespace dscheckpoint::interop::dcp {

// The values that torch's planner would save one by one. Their entries have a name and a path.
std::vector<std::pair<Entry, json::Value>> flatten(const json::Value& root);

// The content of `.metadata`, for entries that have one item each.
std::string encode_metadata(std::span<const Entry> entries);

} // namespace dscheckpoint::interop::dcp
