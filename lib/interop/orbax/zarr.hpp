// The Zarr arrays that Orbax writes, of version 2 or 3.
#pragma once

#include "interop/region.hpp"

namespace dscheckpoint::interop::orbax {

struct ZarrArray {
  std::uint64_t chunk_count = 0;
  bool is_zstd = false;          // each chunk is one frame
  std::uint64_t index_bytes = 0; // each chunk ends in an index of this size, and its CRC
};

ZarrArray parse_zarr(std::string_view description); // a .zarray or a zarr.json
// Throws ErrorKind::damaged if the chunk is cut short. It does not decompress it.
void check_chunk(const ZarrArray& array, const Region& chunk);

} // namespace dscheckpoint::interop::orbax
