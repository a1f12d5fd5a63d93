// Writing the shards of a seal, whose blocks stay in the files that they cover.
#pragma once

#include "checkpoint/write/writer.hpp"

namespace dscheckpoint::checkpoint {

struct FileToSeal {
  struct Tensor {
    TensorInfo info; // without pieces
    std::uint64_t offset = 0;
  };

  std::string path;
  std::uint64_t size_bytes = 0;
  std::vector<Tensor> tensors;
  bool is_small = false; // the file gets a checksum in the manifest, and no shard
  // Some readers of the manifest may not read this file, so the manifest's checksums must not let
  // them confirm a guess at its content.
  bool is_private = false;
  std::size_t group =
      0; // files with the same readers form a group, and only those share an XOR shard
};

// The counterpart of write_data() for a seal. Reads each file once, or twice if an XOR shard covers
// it.
Written write_seal(aio::Context& context, const Destination& destination,
                   const std::vector<FileToSeal>& files, double parity);

} // namespace dscheckpoint::checkpoint
