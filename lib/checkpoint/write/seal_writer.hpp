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
  bool is_small = false; // it gets a checksum in the manifest, and no shard
  // Not every reader of the manifest may read it, so the manifest must not let them test a guess.
  bool is_private = false;
  std::size_t group = 0; // only files of one group share an XOR shard
};

// As write_data(). It reads each file once, and those that an XOR shard covers twice.
Written write_seal(aio::Context& context, const Destination& destination,
                   const std::vector<FileToSeal>& files, double parity);

} // namespace dscheckpoint::checkpoint
