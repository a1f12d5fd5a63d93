// Reading the small files of a seal, which have a checksum in the manifest and no shard.
#pragma once

#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

// Returns the file's bytes once they have matched its checksum. Throws ErrorKind::damaged, with the
// file's name in the fault, if the file is missing or differs.
std::string read_small_file(aio::Context& context, const store::Stored& stored,
                            const FileInfo& file, store::ReadHints hints = {});

} // namespace dscheckpoint::checkpoint
