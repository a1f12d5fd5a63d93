// A pack: the shard of a seal whose one raw block holds copies of small files, back to back.
#pragma once

#include "dscheckpoint/manifest.hpp"

#include <string_view>

namespace dscheckpoint::format {

// Returns all bytes of the pack that the save `id` writes for `copies`, which is not empty, and
// describes it in `shard`, except for the name. The same input always gives the same bytes.
std::vector<std::byte> encode_pack(std::string_view id, std::string_view copies, ShardInfo& shard);

} // namespace dscheckpoint::format
