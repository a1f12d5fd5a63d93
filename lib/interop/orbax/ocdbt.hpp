// TensorStore's OCDBT, the B+tree in which Orbax keeps the keys of its arrays.
#pragma once

#include "interop/region.hpp"

#include <functional>

namespace dscheckpoint::interop::orbax {

// Gives a range of a file of the database, by its relative path, or throws that it is not there.
using OpenRange =
    std::function<Region(const std::string& file, std::uint64_t offset, std::uint64_t size_bytes)>;
// `value` opens the key's value.
using VisitKey = std::function<void(const std::string& key, const std::function<Region()>& value)>;

// Visits each key of the latest version, and checks the CRC of the manifest and of every node.
void walk_ocdbt(const Region& manifest, const OpenRange& open, const VisitKey& visit);

std::uint32_t crc32c(std::string_view bytes);

} // namespace dscheckpoint::interop::orbax
