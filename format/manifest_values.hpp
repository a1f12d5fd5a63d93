// Reading the lists, shapes and extents that several parts of a manifest's JSON have.
#pragma once

#include "base/failure.hpp"
#include "dscheckpoint/manifest.hpp"
#include "format/json.hpp"

namespace dscheckpoint::format {

template <class Read>
auto read_list(const json::Value& list, std::string_view what, std::size_t limit, Read read) {
  check_limit(what, list.size(), limit);
  std::vector<decltype(read(list))> out;
  out.reserve(list.size());
  for (const json::Value& element : list.elements()) out.push_back(read(element));
  return out;
}

inline Shape read_shape(const json::Value& list) {
  return read_list(list, "the number of dimensions", limits::max_rank,
                   [](const json::Value& length) { return length.whole(); });
}

inline Extent read_extent(const json::Value& extent) {
  if (extent.size() != 3) malformed("an extent must be [shard, offset, size]");
  const std::vector<json::Value> fields = extent.elements();
  return {fields[0].whole(), fields[1].whole(), fields[2].whole()};
}

} // namespace dscheckpoint::format
